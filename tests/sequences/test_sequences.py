"""Generated sequences of commands and faults lose nothing and leak nothing.

SEED and SEQUENCES choose other or more sequences, as `make test-sequences` does.

Hypothesis draws each sequence's order of actions, and a number from which their details follow. The
actions come from a deck. As rules of their own, half would be switched off in each sequence, and a
minute would never reach some of them. Checkpoints are written in the background, so what a kill
leaves can differ from one time to the next.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from hypothesis import HealthCheck, Phase, note, seed, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from sequences.project import (
    EVALUATE_EVERY,
    FIRST_LENGTH,
    KILLED,
    SECRETS,
    Fault,
    Project,
    Recipe,
    Run,
    Twins,
    length_for,
)

SEED, SEQUENCES = int(os.environ.get("SEED", 0)), int(os.environ.get("SEQUENCES", 4))
DECK = [
    *("run", "fork", "sweep", "resume", "extend", "predict", "run_into_nan", "repeat"),
    *("add_files", "damage_an_export", "fork", "resume", "extend", "report"),
    "start_in_a_taken_folder",
]

HARMLESS = ["notes.txt", "README.md", "plots/loss.png", "data/train.csv"]
REGKITS_NAMES = [
    *("hf/config.json", "adapter/adapter_model.safetensors", "job.sbatch", "logs/rank-0.log"),
    *("config.yaml", "metrics.jsonl", "model.safetensors", "code/train.py", "checkpoints/a.pt"),
]
ADDED_LATER = [
    *("hf/notes.txt", "adapter/notes.txt", "logs/mine.log", "exports/notes.txt"),
    *("checkpoints/notes.txt", "{checkpoint}/plot.png", "notes.md"),
]
SPACES = {
    "seeds": ["seed=0,1"],
    "a NaN point": ["hooks.poison.at=3,null"],
    "a search": ["optimizer.lr=interval(0.01,0.1)", "--trials", 2, "--no-prune"],
}
DAMAGE = b"damaged!"
KILLS = ["kill", "kill", "kill", "kill the writer"]
FULL_DISKS = ["no inodes", "no inodes", "no bytes", "700 bytes", "3000 bytes"]
# About how many writes a command makes in each phase.
CREATION_WRITES = {"run": 10, "fork": 22, "sweep": 22}
TRAINING_WRITES = {"save": 14, "export": 5, "anywhere": 50}


@dataclass
class Job:
    """A run, fork or sweep that the user has started."""

    arguments: list
    folder: Path
    runs: list[Run] = field(default_factory=list)
    is_extended: bool = False
    needs: Path | None = None
    """The checkpoint that a fork starts from."""

    @property
    def is_sweep(self):
        return self.arguments[0] == "sweep"

    @property
    def is_search(self):
        return "--trials" in self.arguments

    @property
    def record(self):
        return self.folder / ("sweep.json" if self.is_sweep else "run.json")


def length_of(run):
    return yaml.safe_load((run.folder / "config.yaml").read_bytes())["trainer"]["steps"]


class Sequence(RuleBasedStateMachine):
    def __init__(self, home, twins, tally):
        super().__init__()
        self.home, self.twins, self.tally = Path(tempfile.mkdtemp(dir=home)), twins, tally
        self.project = Project(self.home / "project", twins, tally)
        self.jobs, self.folders, self.deck = [], 0, list(DECK)

    # Hypothesis mixes larger integers from the imported code into its draws, which would vary.
    @initialize(number=st.tuples(*[st.integers(0, 99)] * 3))
    def begin(self, number):
        self.number, self.rng = number, random.Random(f"{SEED} {number}")
        self.run()

    @rule(data=st.data())
    def act(self, data):
        self.deck.remove(action := data.draw(st.sampled_from(self.deck)))
        self.rng = random.Random(f"{SEED} {self.number} {self.deck}")
        self.tally[f"action: {action}"] += 1
        getattr(self, action)()

    @invariant()
    def nothing_is_lost_or_leaked(self):
        self.project.check()

    def teardown(self):
        """Finish all that was interrupted, so that each fault's run meets its twin."""
        try:
            if not sys.exception():
                for job in [job for job in self.jobs if self._has_work_left(job)]:
                    self._finish(job)
                self.tally["equal to their twins: runs"] += len(self._finished_runs())
        finally:
            if sys.exception():
                note("\n".join([f"In {self.project.folder}:", *self.project.history]))
            else:
                shutil.rmtree(self.home)

    def _draw_fault(self, phase, writes):
        kind = self.rng.choice(self.rng.choice([KILLS, FULL_DISKS]))
        return Fault(kind, phase, self.rng.randrange(writes))

    def _draw_training_fault(self, job):
        phase = self.rng.choice([*TRAINING_WRITES, "export", "a step", None])
        if phase == "a step":
            saved = min(
                (max(run.checkpoints, default=run.recipe.step) for run in job.runs), default=0
            )
            return Fault("exception", phase, saved + self.rng.randint(1, 4))
        return phase and self._draw_fault(phase, TRAINING_WRITES[phase] * (1 + job.is_sweep))

    # Starting something new.

    def run(self):
        self._start(self._new_run())

    def run_into_nan(self):
        self._start(job := self._new_run(nan_at=self.rng.choice([3, 3, 7, 11])))
        if not job.runs[0].diverges_by(FIRST_LENGTH):
            self._finish(job)
            self._extend(job)

    def fork(self):
        self._start(self._new_fork())

    def sweep(self):
        self._start(self._new_sweep())

    def start_in_a_taken_folder(self):
        job = self.rng.choice([self._new_run, self._new_fork, self._new_sweep])()
        if job.is_sweep:
            other = self.twins.run(Recipe(("seed=1",)), FIRST_LENGTH)
            self.project.add_users_folder(job.folder / "0", other)
        else:
            self.project.add_users_file(job.folder / self.rng.choice(REGKITS_NAMES))
        self._expect(self.project.regkit(job.arguments), 2, "would write over")
        self.tally[f"refused: a {job.arguments[0]} in a taken folder"] += 1

    def _new_job(self, arguments):
        kind = self.rng.choice(["absent", "absent", "empty", "with files", "with files"])
        self.folders += 1
        folder = self.project.folder / f"{arguments[0]}-{self.folders}"
        if kind != "absent":
            folder.mkdir()
        for name in HARMLESS if kind == "with files" else ():
            self.project.add_users_file(folder / name)
        return Job([*arguments, "--out", folder], folder)

    def _new_run(self, nan_at=None):
        job = self._new_job(["run", "exp.yaml", f"hooks.poison.at={json.dumps(nan_at)}"])
        job.runs.append(Run(job.folder, Recipe(("seed=0",)), nan_at))
        return job

    def _new_fork(self):
        if not any(run.record and run.checkpoints for run in self.project.runs):
            self._finish(self.jobs[0])
        starts = [
            (run, step)
            for run in self.project.runs
            for step in run.checkpoints
            if run.record and step >= run.recipe.step
        ]
        parent, step = self.rng.choice(starts)
        # Another rate than the parent's, or the fork would count as the same experiment.
        rate = f"optimizer.lr={0.002 if 'optimizer.lr=0.001' in parent.recipe.overrides else 0.001}"
        recipe = Recipe((rate,), parent.recipe, step)
        overrides = rate, f"trainer.steps={length_for(step, recipe)}", "hooks.poison.at=null"
        job = self._new_job(["fork", parent.folder, *overrides, "--step", step])
        job.runs.append(Run(job.folder, recipe, None))
        job.needs = parent.checkpoints[step]
        return job

    def _new_sweep(self):
        return self._new_job(["sweep", "exp.yaml", *self.rng.choice(list(SPACES.values()))])

    def _start(self, job):
        self.jobs.append(job)
        self.project.runs += job.runs
        if self.rng.random() < 0.7:
            fault = self._draw_fault("creation", CREATION_WRITES[job.arguments[0]])
            self._train(job, job.arguments, fault)
            if self.rng.random() < 0.3:
                return
        self._train(job, job.arguments, self._draw_training_fault(job))

    # Going on with it.

    def resume(self):
        job = self._draw_open_job()
        if job.record.exists():
            self._train(job, ["resume", job.folder], self._draw_training_fault(job))
        else:
            self._expect(self.project.regkit(["resume", job.folder]), 2, "is not a run folder")
            self.tally["refused: a resume before the folder is whole"] += 1

    def repeat(self):
        job = self._draw_open_job()
        self._repeat(job, self._draw_training_fault(job))

    def extend(self):
        if not self._finished_runs():
            self._finish(self.jobs[0])
        jobs = [job for job in self.jobs if job.record.exists() and not job.is_search]
        finished = [job for job in jobs if any(run.is_finished for run in job.runs)]
        if jobs:
            self._extend(self.rng.choice(jobs + finished * 3))

    def _extend(self, job):
        length = max(map(length_of, job.runs)) + EVALUATE_EVERY
        state = "a finished" if any(run.is_finished for run in job.runs) else "an unfinished"
        self.tally[f"extended: {state} {job.arguments[0]}"] += 1
        job.is_extended = True
        arguments = ["resume", job.folder, f"trainer.steps={length}"]
        if self._train(job, arguments, self._draw_training_fault(job)):
            assert all(length_of(run) == length or run.diverges_by(length) for run in job.runs)

    def _draw_open_job(self):
        return self.rng.choice([job for job in self.jobs if self._has_work_left(job)] or self.jobs)

    def _finish(self, job):
        if job.record.exists():
            self._train(job, ["resume", job.folder], None)
        else:
            self._repeat(job, None)

    def _has_work_left(self, job):
        if not job.record.exists() or len(job.runs) < (2 if job.is_sweep else 1):
            return True
        if job.is_search:  # a trial that has failed to start has no run
            points = json.loads(job.record.read_bytes())["points"]
            pairs = zip(job.runs, points, strict=True)
            return not all("verdict" in point or self._has_ended(run) for run, point in pairs)
        return not all(map(self._has_ended, job.runs))

    def _has_ended(self, run):
        if not run.record:
            return False
        if run.diverges_by(length := length_of(run)):
            endings = [each["ended"] for each in run.record["attempts"]]
            return bool(endings and endings[-1]) and endings[-1]["how"] == "diverged"
        return run.is_finished and run.record["step"] == length and not run.is_export_damaged

    def _repeat(self, job, fault):
        if job.is_extended:  # the first command no longer describes it
            self._train(job, ["resume", job.folder], fault)
        elif job.record.exists() or not job.needs or job.needs.exists():
            self.tally["repeated: a command"] += 1
            self._train(job, job.arguments, fault)
        else:  # the parent has gone on since, and has pruned that checkpoint
            self.jobs.remove(job)

    def _train(self, job, arguments, fault):
        """Run a command that trains. Return whether it has run to its end without a fault."""
        outcome = self.project.regkit(arguments, fault, job.record)
        self._find_points(job)
        if outcome.fault:
            self._expect_a_clean_failure(outcome)
        elif job.is_search:
            self._finish_trials(job, outcome)
        else:
            diverged = [run.diverges_by(length_of(run)) for run in job.runs if run.record]
            self.tally["NaN: a run has diverged"] += sum(diverged)
            self._expect(outcome, 1 if diverged and all(diverged) else 0)
        for run in (each for each in job.runs if each.is_export_damaged):
            file = run.folder / "model.safetensors"
            if file.exists() and not file.read_bytes().endswith(DAMAGE):
                run.is_export_damaged = False
                self.tally["export: written again"] += 1
        self.project.check()
        if not outcome.fault:
            self._expect_no_work_left(job)
        return not outcome.fault

    def _finish_trials(self, job, outcome):
        """A search counts a failed trial and does not try it again, so the user resumes that."""
        self._expect(outcome, 0 if all(run.is_finished for run in job.runs) else 1)
        for run in job.runs:
            if run.record and not self._has_ended(run):
                assert run.record["status"] in ("failed", "finished")
                self._expect(self.project.regkit(["resume", run.folder]), 0)

    def _find_points(self, job):
        if job.is_sweep and job.record.exists():
            points = json.loads(job.record.read_bytes())["points"]
            for number in range(len(job.runs), len(points)):
                (override,) = points[number]["overrides"]
                key, _, value = override.partition("=")
                nan_at = json.loads(value) if key == "hooks.poison.at" else None
                recipe = Recipe(("seed=0" if key == "hooks.poison.at" else override,))
                job.runs.append(Run(job.folder / str(number), recipe, nan_at))
                self.project.runs.append(job.runs[-1])

    def _expect(self, outcome, status, words=""):
        assert outcome.status == status, outcome.output
        assert words in outcome.output

    def _expect_a_clean_failure(self, outcome):
        """A fault may also come when the command needs no more from the disk or that process."""
        assert outcome.status in ((0, 1, KILLED) if outcome.fault.family == "kill" else (0, 1, 2))
        assert outcome.fault.family == "exception" or "Traceback" not in outcome.output

    def _expect_no_work_left(self, job):
        assert not self._has_work_left(job)

    # What the user does with the results.

    def add_files(self):
        for run in [run for run in self.project.runs if run.record and run.checkpoints]:
            newest = run.checkpoints[max(run.checkpoints)]
            for name in self.rng.sample(ADDED_LATER, 3):
                self.project.add_users_file(run.folder / name.format(checkpoint=newest))

    def damage_an_export(self):
        if not (run := self._draw_finished_run()):
            return
        how = self.rng.choice(["deleted", "overwritten", "truncated"])
        file = run.folder / "model.safetensors"
        content = file.read_bytes()
        file.unlink()
        if how != "deleted":
            file.write_bytes(content[: -len(DAMAGE) if how == "overwritten" else 400] + DAMAGE)
        run.is_export_damaged = True
        self.project.history.append(f"The export of {run.folder} is {how}.")
        self.tally[f"export: {how}"] += 1
        self._expect(self._predict(run, "predictions.csv", None), 2)

    def predict(self):
        if not (run := self._draw_finished_run()):
            return
        if self.rng.random() < 0.5:
            self.project.add_users_file(self.project.folder / "labels.csv", b"index,label\n0,1\n")
            self._expect(self._predict(run, "labels.csv", None), 2, "--force")
            self.tally["refused: predict over a user's file"] += 1
        if (
            outcome := self._predict(run, "predictions.csv", self._draw_fault("anywhere", 45))
        ).fault:
            self._expect_a_clean_failure(outcome)
            outcome = self._predict(run, "predictions.csv", None)
        self._expect(outcome, 0)
        expected = self.twins.predictions(run.recipe, run.record["step"])
        assert (self.project.folder / "predictions.csv").read_bytes() == expected
        self.tally["equal to their twins: predictions"] += 1

    def _predict(self, run, out, fault):
        """Whatever happens, `out` is as it was, or has the twin's predictions."""
        file = self.project.folder / out
        before = file.exists() and file.read_bytes()
        outcome = self.project.regkit(["predict", run.folder, "--out", out], fault)
        if (after := file.exists() and file.read_bytes()) != before:
            assert after == self.twins.predictions(run.recipe, run.record["step"])
        return outcome

    def _finished_runs(self):
        return [run for run in self.project.runs if run.is_finished]

    def _draw_finished_run(self):
        """Return one with a whole export. The first job is finished if there is none."""
        if all(run.is_export_damaged for run in self._finished_runs()):
            self._finish(self.jobs[0])
        runs = [run for run in self._finished_runs() if not run.is_export_damaged]
        return self.rng.choice(runs) if runs else None

    def report(self):
        if not (shown := [job.folder for job in self.jobs if any(run.record for run in job.runs)]):
            return
        if self.rng.random() < 0.5:
            self.project.add_users_file(self.project.folder / "index.html", b"<!doctype html>\n")
            self._expect(self.project.regkit(["report", *shown, "--out", "index.html"]), 2)
            self.tally["refused: a report over a user's file"] += 1
        self._expect(self.project.regkit(["report", *shown, "--out", "report.html"]), 0)


@pytest.mark.timeout(60 * SEQUENCES)
def test_sequences_of_commands_and_faults(tmp_path):
    twins, tally = Twins(tmp_path / "twins" / "project"), Counter()
    chosen = settings(
        max_examples=SEQUENCES,
        stateful_step_count=len(DECK) + 1,
        phases=[Phase.generate],  # shrinking would take hours
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    try:
        machine = seed(SEED)(lambda: Sequence(tmp_path, twins, tally))
        run_state_machine_as_test(machine, settings=chosen)
    finally:
        print("", *(f"{count:5}  {name}" for name, count in sorted(tally.items())), sep="\n")
    for words in ("kill in", "full disk in", "creation", "in save", "in export", "diverged"):
        assert any(words in name for name in +tally), f"No sequence has had '{words}'."


def test_each_check_notices_its_loss(tmp_path):
    project = Project(tmp_path / "home" / "project", Twins(tmp_path / "twins" / "a"), Counter())
    run = Run(project.folder / "run", Recipe(("seed=0",)), None)
    project.runs.append(run)
    assert project.regkit(["run", "exp.yaml", "--out", run.folder]).status == 0
    project.check()
    for name, added, words in [
        ("exp.yaml", b"\n", "has changed"),
        ("run/logs/rank-0.log", quote(SECRETS["WAREHOUSE"]).encode(), "holds a secret"),
        ("run/checkpoints/step-00000008/state.safetensors", b"\0", "has lost a checkpoint"),
        ("run/model.safetensors", b"\0", "differs from its unbroken twin"),
        ("run/metrics.jsonl", b"{}\n", "differs from its unbroken twin"),
    ]:
        content = (file := project.folder / name).read_bytes()
        file.write_bytes(content + added)
        with pytest.raises(AssertionError, match=words):
            project.check()
        file.write_bytes(content)


def test_a_search_outlives_a_full_disk(tmp_path):
    project = Project(tmp_path / "home" / "project", None, Counter())
    search = ["sweep", "exp.yaml", *SPACES["a search"], "--out", "search"]
    outcome = project.regkit(search, Fault("700 bytes", "bookkeeping", 0), "search/sweep.json")
    assert "Free some space" in outcome.output and "Traceback" not in outcome.output
    assert "Traceback" not in project.regkit(["resume", "search"]).output
