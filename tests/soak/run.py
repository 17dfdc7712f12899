"""Deals faults to real runs, forks and sweeps at random moments. Each has to end as if unbroken.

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
COMMANDS = ("run", "fork", "sweep")


class Soak:
    def __init__(self, seed, folder, disk):
        from faults import AT_REST, LIVE
        from trial import lines_of_creation, survey

        self.seed, self.folder, self.disk, self.kinds = seed, folder, disk, [*LIVE, *AT_REST]
        self.landed, self.runs, self.missed, self.refusals = Counter(), Counter(), 0, 0
        self.surveys = {
            (n, is_exact): survey(folder.parent, n, is_exact, random.Random(seed))
            for is_exact in (False, True)
            for n in (1, 2)
        }
        self.history, self.sharded, self.by_command = [], 0, Counter()
        self.creation_lines = {}
        for name in ("fork", "sweep"):
            trial = self._new_trial(name, folder.parent / name, "on one", random.Random(seed))
            self.creation_lines[name] = lines_of_creation(trial)

    def _new_trial(self, command, folder, title, rng):
        from sweep_trial import SweepTrial
        from trial import ForkTrial, Trial

        kind = {"run": Trial, "fork": ForkTrial, "sweep": SweepTrial}[command]
        trial = kind(folder, *RUNS[title], rng, self.disk, self.history, command != "sweep")
        trial.creation_lines = self.creation_lines.get(command)
        if command == "fork":
            trial.parent = self.surveys[RUNS[title]].folder
        return trial

    def count(self, name):
        """The faults of a kind, or in a phase."""
        return sum(count for key, count in self.landed.items() if name in key)

    def wants(self, total):
        has_all = all(map(self.count, self.kinds)) and all(map(self.faults_in, COMMANDS))
        return self.landed.total() < total or not has_all

    def faults_in(self, command):
        return sum(self.by_command[command, phase] for phase in PHASES)

    def one_run(self, total):
        number = self.runs.total()
        rng, title = random.Random(f"{self.seed} {number}"), list(RUNS)[number % len(RUNS)]
        self.runs[title] += 1
        self.history = []
        command = COMMANDS[(number + number // len(RUNS)) % len(COMMANDS)]  # each with each
        trial = self._new_trial(command, self.folder / command, title, rng)
        if number % 2 == 0:
            trial.format, self.sharded = "sharded", self.sharded + 1
        for _ in range(min(MOST_FAULTS_IN_A_RUN, max(total // len(COMMANDS), 3))):
            if trial.status == "finished" or not self.wants(total):
                break
            kind, phase = self._draw(trial, command, rng)
            survey = self.surveys[min(trial.processes, 2), trial.is_exact]
            if landed_in := trial.suffer(kind, phase, survey):
                self.landed[kind, landed_in] += 1
                self.by_command[command, landed_in] += 1
            else:
                self.missed += 1
            trial.change_processes()
        trial.finish()
        trial.compare_with(self.surveys[RUNS[title]].result)
        self.refusals += trial.refusals
        shutil.rmtree(trial.folder)

    def _draw(self, trial, command, rng):
        """What has been rare so far is likelier, so that even a short soak has some of all."""
        kinds = [kind for kind in self.kinds if trial.can_take(kind) and trial.phases_ahead(kind)]
        kind = min(kinds, key=lambda kind: self.count(kind) + rng.random())
        is_first_creation = not trial.status and not self.by_command[command, "creation"]
        if is_first_creation and "folder" in trial.phases_ahead(kind):
            return kind, "folder"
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
        for name in COMMANDS:
            counts = (self.by_command[name, phase] or "." for phase in PHASES)
            rows += [[f"  in a {name}", *counts, self.faults_in(name)]]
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
