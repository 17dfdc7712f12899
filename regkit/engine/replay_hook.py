"""The hook with which `regkit replay` watches one step, and ends the run after it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from regkit.components.hooks.nan_guard import NanGuard
from regkit.debug import breakpoints
from regkit.debug.non_finite import Probe
from regkit.engine import diagnosis
from regkit.engine.step import JobStep
from regkit.registry.errors import UserError, is_library_file
from regkit.runtime.signals import Stopped


def _stop_in_caller(header: str) -> None:
    """In the innermost frame of the user's own or, failing that, of a built-in part."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back and not frame.f_code.co_filename.endswith("regkit/experiment.py"):
        frames.append(frame)
        frame = frame.f_back
    own = (
        f
        for f in frames
        if not is_library_file(f.f_code.co_filename) or "/components/" in f.f_code.co_filename
    )
    breakpoints.stop_in(next(own, frames[-1]), header)


class Replay:
    def __init__(self, step: int, processes: int, debug: bool) -> None:
        self.number, self.processes, self.debug = step, processes, debug
        self.guard = NanGuard()

    def around_run(self, run: Any) -> Iterator[None]:
        yield from self.guard.around_run(run)

    def around_step(self, step: JobStep) -> Iterator[None]:
        if step.number > self.number:
            raise Stopped(None)
        with ExitStack() as stack:
            if step.number == self.number:
                step._probe = Probe(step.modules, step._bench.setting.split.micro_batch_size)
                stack.enter_context(step._probe.attached())
                if self.debug and step.model is not None:
                    self._entry = stack.enter_context(
                        step.model.register_forward_pre_hook(self._enter)
                    )
                    step._probe.on_finding = lambda found: _stop_in_caller(
                        f"Not finite: {found.what}."
                    )
            yield
        if step.number == self.number and step.loss is not None:
            shown = ", ".join(map(str, step.indices[:32])) + ", ..." * (len(step.indices) > 32)
            logging.getLogger(__name__).info(
                f"Step {self.number}: loss {float(step.loss)!r}, samples {shown}"
            )

    def _enter(self, *_: Any) -> None:
        self._entry.remove()
        _stop_in_caller(f"Step {self.number} calls the model.")

    def before_update(self, step: JobStep) -> None:
        if step.number == self.number and not self.guard.is_finite(step):
            report = diagnosis.explain(step, self.processes)
            raise UserError(f"Step {step.number} has values that are not finite.\n{report}")
