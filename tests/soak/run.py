"""Deals faults to real runs at random moments. Each run has to end as an unbroken one does.

The seed fixes the draws. Where a fault lands also depends on how the processes are scheduled.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import disks

PHASES = (
    *("creation", "reopening", "start-up", "restore", "step", "evaluation"),
    *("save", "pruning", "export", "closing", "at rest"),
)
MOST_FAULTS_IN_A_RUN = 8
# The processes at the start, and `trainer.exact`.
RUNS = {"on two processes": (2, False), "on a changing number": (1, True), "on one": (1, False)}


class Soak:
    def __init__(self, seed, folder, disk):
        from faults import AT_REST, LIVE
        from trial import survey

        self.seed, self.folder, self.disk, self.kinds = seed, folder, disk, [*LIVE, *AT_REST]
        self.landed, self.runs, self.missed, self.refusals = Counter(), Counter(), 0, 0
        self.surveys = {
            (n, is_exact): survey(folder, n, is_exact, random.Random(seed))
            for is_exact in (False, True)
            for n in (1, 2)
        }
        self.history, self.sharded = [], 0

    def count(self, name):
        """The faults of a kind, or in a phase."""
        return sum(count for key, count in self.landed.items() if name in key)

    def wants(self, total):
        return self.landed.total() < total or not all(map(self.count, self.kinds))

    def one_run(self, total):
        from trial import Trial

        number = self.runs.total()
        rng, title = random.Random(f"{self.seed} {number}"), list(RUNS)[number % len(RUNS)]
        self.runs[title] += 1
        self.history = []
        trial = Trial(self.folder / "run", *RUNS[title], rng, self.disk, self.history, True)
        if number % 2 == 0:
            trial.format, self.sharded = "sharded", self.sharded + 1
        for _ in range(MOST_FAULTS_IN_A_RUN):
            if trial.status == "finished" or not self.wants(total):
                break
            kind, phase = self._draw(trial, rng)
            survey = self.surveys[min(trial.processes, 2), trial.is_exact]
            if landed_in := trial.suffer(kind, phase, survey):
                self.landed[kind, landed_in] += 1
            else:
                self.missed += 1
            trial.change_processes()
        trial.finish()
        trial.compare_with(self.surveys[RUNS[title]].result)
        self.refusals += trial.refusals
        shutil.rmtree(trial.folder)

    def _draw(self, trial, rng):
        """What has been rare so far is likelier, so that even a short soak has some of all."""
        kinds = [kind for kind in self.kinds if trial.can_take(kind) and trial.phases_ahead(kind)]
        kind = min(kinds, key=lambda kind: self.count(kind) + rng.random())
        if rng.random() < 0.25:
            return kind, None
        folder = "reopening" if trial.status else "creation"
        seen = {p: self.count(folder if p == "folder" else p) for p in trial.phases_ahead(kind)}
        weights = [(1 + count - min(seen.values())) ** -1.0 for count in seen.values()]
        return kind, rng.choices(list(seen), weights)[0]

    def table(self):
        rows = [["", *PHASES, "all"]]
        rows += [
            [kind, *(self.landed[kind, phase] or "." for phase in PHASES), self.count(kind)]
            for kind in self.kinds
        ]
        rows += [["all", *map(self.count, PHASES), self.landed.total()]]
        widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
        lines = [
            " ".join([row[0].ljust(widths[0]), *map(str.rjust, map(str, row[1:]), widths[1:])])
            for row in rows
        ]
        return "\n".join(
            [
                *lines,
                f"Runs: {', '.join(f'{self.runs[title]} {title}' for title in RUNS)}.",
                f"Of these, with sharded checkpoints: {self.sharded}.",
                f"Not counted, as they came too late or met nothing: {self.missed}.",
                f"Refused with no sound checkpoint, until one was restored: {self.refusals}.",
                f"The full disk was {self.disk.description}.",
            ]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="at least; and one of each kind")
    parser.add_argument("--no-mount", action="store_true", help="limit file sizes instead")
    options = parser.parse_args()
    if not __debug__ or sys.platform != "linux":
        sys.exit("The soak needs Linux, and Python without -O.")
    os.environ["OMP_NUM_THREADS"] = "1"
    began, home = time.monotonic(), Path(tempfile.mkdtemp(prefix="regkit-soak-")).resolve()
    tempfile.tempdir = str(home)  # a killed worker leaves a folder there
    (folder := home / "disk").mkdir()
    disk = disks.FileSizeLimit() if options.no_mount else disks.best_at(folder)

    import command

    command.get_ready()
    soak = None
    try:
        soak = Soak(options.seed, folder, disk)
        while soak.wants(options.faults):
            soak.one_run(options.faults)
            print(f"{soak.landed.total()} faults in {soak.runs.total()} runs", flush=True)
    except Exception:
        print(*(soak.history if soak else ()), traceback.format_exc(), sep="\n")
        command.left_behind(seconds=0)
        disk.free()
        kept = shutil.copytree(folder, f"{home}-failed")
        sys.exit(f"FAILED with --seed {options.seed}. The run folders are kept in {kept}")
    finally:
        command.left_behind(seconds=0)
        disk.close()
        shutil.rmtree(home)
    print(soak.table())
    print(
        f"Seed {options.seed}: all ended as the unbroken runs, in {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    main()
