"""The hook with which `regkit verify` compares a split batch's gradient with the whole one's."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy
from torch import Tensor

from regkit.debug.hashing import fingerprint
from regkit.engine.independence import ConstantDraws, without_batch_statistics
from regkit.engine.split_check import some_values
from regkit.engine.step import JobStep
from regkit.runtime import collectives, world
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.dispatch import tree_leaves
from regkit.weights.shards import whole


class GradientTrace:
    """Appends each update's gradient to `file`. It skips the update, so that no error grows."""

    def __init__(self, file: Path, last: int) -> None:
        self.file, self.last = file, last
        self._has_drawn, self._inputs = False, 0.0

    def around_step(self, step: JobStep) -> Iterator[None]:
        with ExitStack() as stack:
            for module, state in (
                (random, random.getstate),
                (numpy.random, numpy.random.get_state),
            ):
                stack.enter_context(patched(module, "seed", self._wrap_seed(module.seed, state)))
            stack.enter_context(without_batch_statistics(step.modules))
            stack.enter_context(ConstantDraws())
            tensors = (
                each for each in tree_leaves(step.peek_batches()) if isinstance(each, Tensor)
            )
            own = sum(
                float(each.real.double().where(each != -100, 0).abs().sum()) for each in tensors
            )
            self._inputs = sum(collectives.gather(own))
            yield
        if step.number == self.last:
            step.stop()

    def _wrap_seed(self, seed: Callable[[int], None], state: Callable[[], Any]) -> Any:
        seeded = fingerprint(state())

        def checked_seed(value: int) -> None:
            nonlocal seeded
            self._has_drawn |= fingerprint(state()) != seeded
            seed(value)
            seeded = fingerprint(state())

        return checked_seed

    def before_update(self, step: JobStep) -> None:
        step.skip()
        gradients = [p.grad for m in step.modules for p in m.parameters() if p.grad is not None]
        values = [each for g in gradients for each in some_values(whole(g)).tolist()]
        record = {"step": step.number, "gradient": values, "inputs": self._inputs}
        if world.current().rank == 0:
            with self.file.open("a") as file:
                print(json.dumps(record | {"has_drawn": self._has_drawn}), file=file)
