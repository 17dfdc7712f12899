"""One sweep, from its first command through its faults to the comparison of its points.

Its two points differ only in their loader workers, so each has to end as the unbroken run did.
The faults are generators, as in faults.py.
"""

import functools
import os
import re
import signal

import faults
from command import Command
from trial import EXPERIMENT, Trial

from regkit.runtime.signals import STOP_SIGNALS


def kill_launcher(sweep, command):
    os.kill(command.pid, signal.SIGKILL)
    yield "SIGKILL"
    sweep.missed |= command.status == 0
    assert command.status == -signal.SIGKILL or (command.status, sweep.status) == (0, "finished")


def kill_part(name, sweep, command):
    """The sweep goes on with its other point, and says that one has failed."""
    ranks = 4 if sweep.is_supervised else 2  # the sweep's helper and a point come between
    generation = {"forkserver": 1, "rank": ranks, "worker": ranks + 1}[name]
    has_begun = name != "worker" or command.step
    yield faults.strike(sweep.rng, command.family()[generation] * bool(has_begun), signal.SIGKILL)
    assert command.status == (0 if sweep.status == "finished" else 1)
    assert set(sweep.statuses) <= {"finished", "failed", "dead"}


def stop(number, sweep, command):
    before, whom = sweep.statuses, sweep.rng.choice(["the launcher", "the group"])
    os.kill(command.pid if whom == "the launcher" else -command.pid, number)
    yield f"to {whom}"
    assert command.status in (-number, 128 + number) or sweep.status == "finished"
    for point, status in zip(sweep.points, before, strict=True):
        assert point.status in ("finished", "stopped", status)
        if point.status == "stopped" != status:
            assert point.run.step == max(point.saved_steps, default=0), "it stopped without saving"


def full_disk(sweep, command):
    saved = [max(point.sound_steps, default=0) for point in sweep.points]
    yield sweep.disk.fill(sweep.rng, [each for same in command.family() for each in same])
    sweep.disk.free()
    sweep.missed |= command.status == 0
    assert command.status in (1, 2) or (command.status, sweep.status) == (0, "finished")
    for point, step in zip(sweep.points, saved, strict=True):
        assert max(point.saved_steps, default=0) >= step, "it cost a checkpoint"


def two_at_once(sweep, command):
    unfinished = sum(status != "finished" for status in sweep.statuses)
    rival = Command(sweep.arguments())
    if command.place:  # the first waits at its line, so they are sure to meet
        rival.wait_until()
    command.go_on()
    rival.finish()
    yield f"{rival.arguments[0]} exited with {rival.status}"
    sweep.check_output(rival)
    assert sweep.status == "finished"
    assert sorted([command.status, rival.status]) in ([0, 0], [0, 2])
    assert all("is still running" in each.output for each in (command, rival) if each.status)
    assert sweep.attempts <= sweep.attempts_at_start + unfinished, "a point ran twice"


class SweepTrial(Trial):
    live_faults = {  # noqa: RUF012
        "SIGKILL launcher": kill_launcher,
        **{
            f"SIGKILL {name}": functools.partial(kill_part, name)
            for name in ("rank", "worker", "forkserver")
        },
        **{number.name: functools.partial(stop, number) for number in STOP_SIGNALS},
        "full disk": full_disk,
        "two at once": two_at_once,
    }

    def __init__(self, folder, processes, is_exact, rng, *rest):
        super().__init__(folder, processes, is_exact, rng, *rest)
        self.points = [Trial(folder / name, processes, is_exact, rng) for name in "01"]
        self.jobs = rng.choice([1, 2]) if processes == 1 else 1

    @property
    def statuses(self):
        return [point.status for point in self.points]

    @property
    def status(self):
        if not (self.folder / "sweep.json").exists():
            return None
        return "finished" if set(self.statuses) == {"finished"} else " and ".join(self.statuses)

    @property
    def attempts(self):
        return sum(point.attempts for point in self.points)

    @property
    def next_point(self):
        """The one that the next command starts first."""
        return next((each for each in self.points if each.status != "finished"), self.points[-1])

    @property
    def sound_steps(self):
        return self.next_point.sound_steps

    def first_words(self):
        return ["sweep", EXPERIMENT, "trainer.workers=1,2", "--jobs", self.jobs]

    def change_processes(self):
        """A repeated sweep has to have the same overrides."""

    def can_take(self, kind):
        if kind in faults.AT_REST:  # one checkpoint stays sound, so that none has to be restored
            has_spare = len(self.sound_steps) > 1 or not kind.endswith("file")
            return has_spare and self.next_point.can_take(kind)
        return True

    def phases_ahead(self, kind):
        ahead = super().phases_ahead(kind)
        if kind in ("SIGKILL rank", "SIGKILL forkserver"):
            ahead.pop("folder", None)
        return ahead

    def suffer(self, kind, phase, survey):
        if kind in faults.AT_REST:
            self.next_point.history = self.history
            return self.next_point.suffer(kind, phase, survey)
        return super().suffer(kind, phase, survey)

    def check_output(self, command):
        super().check_output(command)
        for file in self.folder.glob("*/logs/output.log"):
            assert not re.search(faults.NOISE, text := file.read_text(errors="replace")), text

    def forget_replaced_damage(self):
        for point in self.points:
            point.forget_replaced_damage()

    def mend_if_hopeless(self):
        """`can_take` rules that out."""

    def compare_with(self, expected):
        for point in self.points:
            point.compare_with(expected)
