"""Lives inside the run: tells the soak which phase it is in, and waits for it at a chosen line.

Some phases last a millisecond, and no clock would find them. So a moment can also be the nth line
that regkit runs in a phase. The fault itself always comes from outside.
"""

import functools
import os
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import regkit
from regkit.engine import checkpoint_writer, checkpointing, evaluation, loop
from regkit.launchers import attempt, supervisor
from regkit.lifecycle import changes, forking, preparing, start
from regkit.runs import checkpoints
from regkit.sweeps import start as sweeps

_TRACED = (str(Path(regkit.__file__).parent), "shutil.py", "pathlib.py")
_VISITS = 3  # of one line that count, or a long loop would draw every fault


@dataclass(frozen=True)
class Line:
    phase: str
    occurrence: int
    number: int


class _Stretch:
    """One occurrence of a phase, on one thread."""

    def __init__(self, probe, phase):
        self.probe, self.phase, self.visits, self.lines = probe, phase, Counter(), 0
        probe.occurrences[phase] += 1
        aim = probe.aim
        is_aimed_at = aim and (aim.phase, aim.occurrence) == (phase, probe.occurrences[phase])
        self.target = aim.number if is_aimed_at else None
        self.is_traced = is_aimed_at or probe.counts_lines

    def on_call(self, frame, event, argument):
        name = frame.f_code.co_filename
        return _on_line if name.startswith(_TRACED[0]) or name.endswith(_TRACED[1:]) else None

    def on_line(self, frame):
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        self.visits[place] += 1
        if self.visits[place] <= _VISITS:
            self.lines += 1
            if self.lines == self.target:
                self.probe.tell("at", self.phase, place)
                os.read(self.probe.go, 1)


_here = threading.local()


def _on_line(frame, event, argument):
    if event == "line" and (stretch := getattr(_here, "stretch", None)):
        stretch.on_line(frame)
    return _on_line


class Probe:
    def __init__(self, news, go, aim, counts_lines):
        self.news, self.go, self.aim, self.counts_lines = news, go, aim, counts_lines
        self.occurrences = Counter()

    def tell(self, *words):
        os.write(self.news, " ".join(map(str, words)).encode() + b"\n")

    def switch_to(self, stretch):
        previous, _here.stretch = getattr(_here, "stretch", None), stretch
        if previous and self.counts_lines:
            self.tell("lines", previous.phase, previous.lines)
        is_main = threading.current_thread() is threading.main_thread()
        self.tell("phase", "main" if is_main else "background", stretch.phase if stretch else "")
        sys.settrace(stretch.on_call if stretch and stretch.is_traced else None)
        frame = sys._getframe()
        while (frame := frame.f_back) and stretch and stretch.is_traced:
            frame.f_trace = stretch.on_call(frame, "call", None)
        return previous

    def mark(self, owner, name, phase, then="back"):
        """Afterwards comes the phase `then`: "back" is the one before, and None the same."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def marked(*arguments, **keywords):
            if os.environ.get("RANK", "0") != "0":
                return function(*arguments, **keywords)
            if phase == "step":
                self.tell("step", arguments[0]._progress.step + 1)
            previous = self.switch_to(_Stretch(self, phase)) if phase else None
            try:
                return function(*arguments, **keywords)
            finally:
                if then:
                    self.switch_to(previous if then == "back" else _Stretch(self, then))

        setattr(owner, name, marked)

    def install(self):
        """Ranks are forked from this process, so they have it too."""
        os.register_at_fork(after_in_child=_forget)
        self.mark(preparing, "_prepare_folder", "folder")
        self.mark(changes, "amend", "folder")
        self.mark(forking, "create_or_claim", "folder")
        self.mark(sweeps, "create_or_claim", "folder")
        self.mark(attempt, "run_as_rank", "start-up")
        start.run_as_rank = attempt.run_as_rank
        self.mark(checkpointing.LoopCheckpointer, "restore", "restore")
        self.mark(loop.Loop, "_begin_step", "step", then=None)
        self.mark(evaluation.Evaluator, "evaluate", "evaluation")
        self.mark(checkpoint_writer.PlainWriter, "_write", "save")
        self.mark(checkpoints, "remove", "pruning")
        self.mark(checkpointing, "export", "export")
        self.mark(loop.Loop, "_test_and_export", None, then="closing")
        ask = supervisor._Agent._ask_to_stop
        supervisor._Agent._ask_to_stop = lambda *given: (ask(*given), self.tell("relayed", ""))


def _forget():
    sys.settrace(None)
    _here.stretch = None
