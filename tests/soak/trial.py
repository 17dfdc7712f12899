"""One run or fork, from its first command through its faults to the comparison of its result."""

import os
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import faults
from command import Command, left_behind
from probe import Line
from safetensors.numpy import load_file

from regkit.runs import checkpoints
from regkit.runs.folder import RunFolder
from regkit.runs.weights import weights_file

EXPERIMENT = Path(__file__).with_name("exp.yaml").resolve()
STEPS, SAVE_EVERY, EVALUATE_EVERY, KEEP_LAST = 30, 4, 7, 2
FORK_STEP = 12
_LOCKS = {".launcher.lock", ".main-rank.lock", ".run.json.updating"}


@dataclass
class Survey:
    """What a run without faults shows."""

    result: dict
    seconds: float
    lines: dict
    folder: Path
    """Of the unbroken run, which is the parent of forks."""


def survey(folder, processes, is_exact, rng):
    name = f"{processes}{'-exact' * is_exact}"
    trial = Trial(folder / f"unbroken-{name}", processes, is_exact, rng)
    trial.workers, trial.keep_every = 0, FORK_STEP
    seconds, result, unbroken = trial.finish().seconds, trial.result(), trial.folder
    trial, lines = Trial(folder / f"surveyed-{name}", processes, is_exact, rng), {}
    for limit in ("0s", "null"):  # stopped after a step, so that there is something to restore
        command = Command([*trial.arguments(), f"trainer.max_time={limit}"], counts_lines=True)
        trial.end(command)
        assert command.status == 0, command.output
        lines |= command.lines
    trial.compare_with(result)
    return Survey(result, seconds, lines, unbroken)


def lines_of_creation(trial):
    """Count the lines in which a new trial's command creates its folder."""
    command = Command(trial.arguments(), counts_lines=True)
    assert command.wait_until(lambda: trial.status and command.lines["folder"]), command.output
    os.kill(command.pid, signal.SIGKILL)
    trial.end(command)
    return command.lines["folder"][0]


def _checkpoint_of(file):
    return next(each for each in file.parents if each.name.startswith("step-"))


def _bytes_by_name(weights):
    """Without FSDP, each tensor of a sharded checkpoint is whole in one of its files."""
    files = weights.glob("*.safetensors") if weights.is_dir() else [weights]
    return {name: each.tobytes() for file in files for name, each in load_file(file).items()}


class Trial:
    live_faults, first_step = faults.LIVE, 0
    creation_lines = None
    """Unless they are those of the surveyed run."""

    def __init__(
        self, folder, processes, is_exact, rng, disk=None, history=None, may_restart=False
    ):
        self.folder, self.rng, self.disk = folder, rng, disk
        self.processes, self.is_exact = processes, is_exact
        self.restarts = int(may_restart and rng.random() < 0.15)
        self.workers, self.format, self.keep_every = rng.choice([1, 2]), "plain", "null"
        self.history = [] if history is None else history
        self.backups, self.refusals, self.missed = {}, 0, False

    @property
    def is_supervised(self):
        return self.processes > 1 or self.restarts

    @property
    def run(self):
        return RunFolder(self.folder)

    @property
    def status(self):
        return self.run.status if (self.folder / "run.json").exists() else None

    @property
    def attempts(self):
        return len(self.run.read_record()["attempts"]) if self.status else 0

    @property
    def saved_steps(self):
        return checkpoints.saved_steps(self.folder / "checkpoints")

    @property
    def sound_steps(self):
        """By what was done to them, not by regkit's opinion."""
        damaged = set(map(_checkpoint_of, self.backups))
        root = self.folder / "checkpoints"
        return [s for s in self.saved_steps if checkpoints.folder_for(root, s) not in damaged]

    def arguments(self):
        processes = f"launcher.processes={self.processes}"
        if self.status and self.rng.random() < 0.5:
            return ["resume", self.folder, *[processes] * self.is_exact]
        return [*self.first_words(), processes, *self.settings(), "--out", self.folder]

    def first_words(self):
        return ["run", EXPERIMENT, f"trainer.workers={self.workers}"]

    def settings(self):
        return [
            *(f"launcher.max_restarts={self.restarts}", f"trainer.exact={self.is_exact}"),
            *(f"trainer.checkpoint_format={self.format}", f"trainer.keep_every={self.keep_every}"),
        ]

    def change_processes(self):
        """Only `trainer.exact` promises the same result then."""
        if self.is_exact:
            self.processes = self.rng.choice([n for n in (1, 2, 3, 4) if n != self.processes])

    def can_take(self, kind):
        if kind.endswith("file"):
            return bool(self.sound_steps)
        if kind == "torn metrics":
            file = self.folder / "metrics.jsonl"
            return file.exists() and file.read_bytes().endswith(b"\n")
        if kind == "SIGKILL forkserver":
            return self.is_supervised
        return kind in faults.LIVE or bool(self.status)

    def phases_ahead(self, kind):
        """How often each is sure to come in the next attempt."""
        done = max(self.sound_steps, default=self.first_step)
        left, saves = STEPS - done, -(-(STEPS - done) // SAVE_EVERY)
        ahead = {"folder": 1, "start-up": 1, "restore": 1, "step": min(left, 12)}
        ahead |= {"evaluation": min(1 + left // EVALUATE_EVERY, 2), "save": min(saves, 3)}
        ahead |= {"pruning": min(saves - KEEP_LAST - 1, 2), "export": 1, "closing": 1}
        if kind == "SIGKILL worker":
            names = ["step", "evaluation", "save", "pruning"] if left > SAVE_EVERY else []
            ahead = {name: ahead[name] for name in names}
        elif kind == "SIGKILL rank" and self.is_supervised:
            del ahead["folder"]
        return {name: count for name, count in ahead.items() if count > 0}

    def suffer(self, kind, phase, survey):
        """Returns the phase in which it landed, if it did. With no `phase`, the clock decides."""
        if kind in faults.AT_REST:
            self.history.append(f"{kind}: {faults.AT_REST[kind](self)}")
            return "at rest"
        self.mend_if_hopeless()
        if phase and phase not in self.phases_ahead(kind):  # the mended checkpoint is past it
            return None
        self.status_at_start, self.attempts_at_start = self.status, self.attempts
        self.start_step = max(self.sound_steps, default=self.first_step)
        aim, delay = None, self.rng.uniform(0, survey.seconds)
        if phase:
            occurrence = self.rng.randint(1, self.phases_ahead(kind)[phase])
            lines = phase == "folder" and not self.status and self.creation_lines
            lines = lines or self.rng.choice(survey.lines[phase])
            aim = Line(phase, occurrence, self.rng.randint(1, lines))
        command = self._start(aim)
        if aim:
            is_alive = command.wait_until(lambda: command.place)
        else:
            moment = command.started + delay
            is_alive = command.wait_until(lambda: command.has_begun and time.monotonic() > moment)
        phase, self.missed = phase or command.phase, self.status == "finished"
        if phase == "folder":
            phase = "reopening" if self.status_at_start else "creation"
        fault = self.live_faults[kind](self, command)
        moment = f"at {command.place}" if aim else f"after {delay:.2f} s"
        self.history.append(f"{kind} in {phase}, {moment}")
        detail = next(fault) if is_alive else None
        self.history[-1] += f": {detail or 'not dealt'}"
        self.end(command)
        if detail:
            next(fault, None)
        else:
            assert (command.status, self.status) == (0, "finished")
        return phase if detail and not self.missed else None

    def _start(self, aim=None):
        command = Command(self.arguments(), aim)
        self.history.append(f"$ regkit {' '.join(command.arguments)}")
        return command

    def end(self, command):
        command.finish()
        left = left_behind()
        told = re.sub(r"(?m)^(step \d|note at|  \|).*\n", "", command.output)
        self.history.append(f"{told}[exit status {command.status}, {self.status}]")
        assert not left, f"left behind: {left}"
        self.check_output(command)
        self.forget_replaced_damage()

    def forget_replaced_damage(self):
        for file, (inode, _) in list(self.backups.items()):
            folder = _checkpoint_of(file)
            if not folder.exists() or folder.stat().st_ino != inode:  # it was set aside
                del self.backups[file]

    def check_output(self, command):
        assert not re.search(faults.NOISE, command.output), command.output

    def mend_if_hopeless(self):
        """With no sound checkpoint the run is refused untouched, until the user restores one."""
        if self.sound_steps or not self.saved_steps:
            return
        before = self.saved_steps, self.run.metrics_file.exists() and self.run.metrics
        self.end(command := self._start())
        assert command.status == 2 and "Restore one from a backup" in command.output
        assert before == (self.saved_steps, self.run.metrics_file.exists() and self.run.metrics)
        oldest = min(self.backups)
        oldest.write_bytes(self.backups.pop(oldest)[1])
        self.history.append(f"restored {oldest.parent.name}/{oldest.name}")
        self.refusals += 1

    def finish(self):
        if self.status != "finished":
            self.mend_if_hopeless()
            self.end(command := self._start())
            assert (command.status, self.status) == (0, "finished")
            return command
        return None

    def result(self):
        run, record = self.run, self.run.read_record()
        result = {name: record[name] for name in ("step", "summary", "best", "checkpoint")}
        for which in ("final", "best", STEPS):
            result[f"{which} weights"] = _bytes_by_name(weights_file(run, which))
        for file in (run.metrics_file, *self.folder.glob("media/*")):
            result[file.name] = file.read_bytes()
        result["files"] = {path.name for path in self.folder.iterdir()} - _LOCKS
        return result

    def compare_with(self, expected):
        result = self.result()
        differing = [name for name in result | expected if result.get(name) != expected.get(name)]
        assert not differing, f"these differ from the unbroken run's: {', '.join(differing)}"
        assert not list(self.folder.glob("*/.*.partial")), "a partial file was left"
        assert len(self.saved_steps) <= KEEP_LAST + 1, "old checkpoints were left"
        assert all(each["ended"] for each in self.run.read_record()["attempts"])


class ForkTrial(Trial):
    """A fork of the unbroken run that changes nothing, so it has to end as that run did."""

    first_step, parent = FORK_STEP, None

    def first_words(self):
        return ["fork", self.parent, "--step", FORK_STEP, f"trainer.workers={self.workers}"]
