"""Resumes a checkpoint of version 0.2, whose job `lightning` took the steps itself."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from regkit.experiment.lightning.private import Internals

PARTS = ("marks", "logs", "(data)")
"""The parts to migrate. The weights, the optimizer and the schedulers have today's format."""


def migrate(
    saved: Mapping[str, Any], inside: Internals, step: int, batch_size: int, stack: ExitStack
) -> bool:
    """Move the Trainer to the end of this step, and return whether that is within an epoch."""
    trainer, marks, logs = inside.trainer, saved["marks"], saved["logs"]
    inside.move_to(step, marks["epoch"])
    inside.callback_metrics.update(logs["latest"])
    for path, state in logs["metrics"].items():
        vars(trainer.lightning_module.get_submodule(path)).update(state)
    sums = {name: each for name, each in logs["sums"].items() if not isinstance(each, str)}

    def add_sums(proceed: Callable[[Any], None], fetcher: Any) -> None:
        """Add the saved sums after a batch, once `self.log` has shown how each value is logged."""
        while sums:
            name, (_, value, samples) = sums.popitem()
            inside.add_to_epoch(name, value, samples)
        proceed(fetcher)

    stack.enter_context(inside.wrapped("after_batch", add_sums))
    batches = (step - marks["first_step"] + 1) * trainer.accumulate_grad_batches
    length = saved["(data)"]["length"]
    has_ended_epoch = bool(length) and step * batch_size % length < batch_size
    (inside.move_in_epoch if has_ended_epoch else inside.skip_in_new_pass)(batches)
    inside.advance_schedulers("step")  # that version did so only as the next step began
    if has_ended_epoch:
        inside.advance_schedulers("epoch")
        inside.count_epoch()
    return not has_ended_epoch
