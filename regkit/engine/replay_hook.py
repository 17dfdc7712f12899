"""The hook with which `regkit replay` watches one step, and ends the run after it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from regkit.components.hooks.nan_guard import NanGuard
from regkit.debug import breakpoints
from regkit.debug.non_finite import Probe
from regkit.engine import diagnosis
from regkit.engine.fetching import show_indices
from regkit.engine.step import JobStep
from regkit.registry.errors import UserError
from regkit.runtime.signals import Stopped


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
                    step._probe.on_finding = lambda found: breakpoints.stop_in_next_part(
                        f"Not finite: {found.what}."
                    )
            yield
        if step.number == self.number and step.loss is not None:
            shown = show_indices(step.indices)
            logging.getLogger(__name__).info(
                f"Step {self.number}: loss {float(step.loss)!r}, samples {shown}"
            )

    def _enter(self, *_: Any) -> None:
        self._entry.remove()
        breakpoints.stop_in_next_part(f"Step {self.number} calls the model.")

    def before_update(self, step: JobStep) -> None:
        if step.number == self.number and not self.guard.is_finite(step):
            report = diagnosis.explain(step, self.processes)
            raise UserError(f"Step {step.number} has values that are not finite.\n{report}")
