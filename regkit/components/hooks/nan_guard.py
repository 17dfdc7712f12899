"""Keeps a value that is not finite out of the weights."""

import logging
import shlex
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from regkit import DivergedError, Step, dist, log
from regkit.runtime.torch_private.modules import has_buffers, persistent_buffers


class NanGuard:
    """Checks the loss and the gradients before each update, and says where a NaN or inf began.

    `stop` ends the run as diverged. `skip` leaves out the update and restores the buffers, such as
    BatchNorm's statistics, and ends it only after `max_skips` in a row. `nan-guard/skipped` counts
    the skips. With fp16 the loss scaler looks after the gradients, so only the loss is checked.
    """

    draws_nothing = same_on_all_ranks = True

    def __init__(
        self, action: Literal["stop", "skip"] = "stop", max_skips: PositiveInt = 20
    ) -> None:
        self.action, self.max_skips = action, max_skips
        self.skipped = self.in_a_row = 0
        self._owners: list[torch.nn.Module] | None = None
        self._buffers: list[tuple[Any, str, torch.Tensor]] = []
        if action == "skip":
            self.around_step = self._keep_buffers

    @staticmethod
    def refuses_strategies(action: str) -> dict[str, str]:
        reason = "DeepSpeed cannot skip an update. Use action: stop, or fsdp."
        return {"deepspeed": reason} if action == "skip" else {}

    def around_run(self, run: Any) -> Iterator[None]:
        self.run = run
        yield

    def _keep_buffers(self, step: Step) -> Iterator[None]:
        if self._owners is None:
            modules = (module for root in step.modules for module in root.modules())
            self._owners = list(filter(has_buffers, modules))
        self._buffers = [
            (owner, name, buffer.clone())
            for owner in self._owners
            for name, buffer in persistent_buffers(owner)
        ]
        yield

    def before_update(self, step: Step) -> None:
        if step.is_finite():
            self.in_a_row = 0
            return
        report = f"Step {step.number} has values that are not finite.\n{step.explain_non_finite()}"
        self.skipped, self.in_a_row = self.skipped + 1, self.in_a_row + 1
        if self.action == "stop" or self.in_a_row > self.max_skips:
            why = f"\n{self.max_skips} updates before it were skipped (max_skips)." * (
                self.action == "skip"
            )
            command = f"regkit replay {shlex.quote(str(self.run.dir))} --debug"
            raise DivergedError(f"{report}{why}\nTo look at it: {command}")
        step.skip()
        log("nan-guard/skipped", self.skipped)
        for owner, name, before in self._buffers:
            getattr(owner, name).detach().copy_(before)
        if dist.is_main():
            logging.getLogger(__name__).warning(f"{report}\nIts update is skipped.")

    def state_dict(self) -> dict[str, int]:
        return {"skipped": self.skipped, "in_a_row": self.in_a_row}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.skipped, self.in_a_row = state["skipped"], state["in_a_row"]
