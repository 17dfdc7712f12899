"""The step that a job works with: its micro-batches, their backward passes, and the update."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regkit.debug.non_finite import Probe
from regkit.engine import diagnosis
from regkit.engine.data.fetching import Loaded
from regkit.engine.data.loader import TrainLoader
from regkit.engine.gradients import Gradients
from regkit.engine.hooks import Hooks
from regkit.engine.means import WeightedMeans, as_output
from regkit.engine.roster import Roster
from regkit.engine.settings import RunSettings
from regkit.kinds.records import Output, Step
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.seeding import seed_all


@dataclass
class Workbench:
    """What every step of a loop shares."""

    settings: RunSettings
    model: Any
    feed: TrainLoader | None
    gradients: Gradients
    means: WeightedMeans
    hooks: Hooks
    is_plain: bool
    """Nothing draws a random number outside the micro-batches, and the job asks for no skip."""

    def __post_init__(self) -> None:
        self.positions = self.settings.layout.positions(world.current().rank)
        self.roster = Roster(self.gradients.optimizers, self.gradients.modules)
        self.steppers = {
            id(each): self.gradients.stepper(each) for each in self.gradients.optimizers
        }


class JobStep(Step):
    """What `loop.steps` yields: iterate over it, call `backward` for each, then `update`."""

    def __init__(self, number: int, bench: Workbench) -> None:
        optimizers = bench.gradients.optimizers
        super().__init__(number, bench.model, optimizers[0] if optimizers else None)
        self._bench = bench
        self._loaded: Loaded | None = None
        self._passes = self._updates = 0
        self._is_last = False
        self._means = bench.means
        self._updating: Sequence[Any] = optimizers
        self._closure: Callable[[], None] | None = None
        self._probe: Probe | None = None
        self._is_repeat = False

    @property
    def indices(self) -> Sequence[int]:
        feed = self._bench.feed
        return feed.indices(self.number - 1) if feed and self.number else ()

    @property
    def loss(self) -> Tensor | None:
        return self._bench.gradients.loss

    @property
    def weight(self) -> Tensor | None:
        return self._bench.gradients.weight

    @property
    def modules(self) -> Sequence[Any]:
        return self._bench.gradients.modules

    @property
    def gradients(self) -> Sequence[Tensor]:
        return self._bench.gradients.own(self._updating)

    def explain_non_finite(self) -> str:
        return diagnosis.explain(self)

    def _close(self) -> None:
        self._load()  # even if the job had no use for it, so that the data keeps pace
        self._closure = None

    def _load(self) -> Loaded:
        if self._loaded is None:
            bench = self._bench
            nothing = Loaded([None] * len(bench.positions), bench.settings.layout.micro_batch_size)
            self._loaded = bench.feed.next() if bench.feed else nothing
        return self._loaded

    def _seed(self, *moment: int | str) -> None:
        """The same on every rank, for whatever draws outside a micro-batch."""
        if not self._bench.is_plain:
            settings = self._bench.settings
            seed_all(settings.device, settings.seed, self.number, *moment)

    def __iter__(self) -> Iterator[Any]:
        """This rank's micro-batches: on the device, seeded, and under autocast.

        Going through them again gives the same batches with new draws.
        """
        settings, positions = self._bench.settings, self._bench.positions
        batches = self._load().batches
        self._passes += 1
        for position, batch in zip(positions, batches, strict=True):
            self._is_last = position == positions[-1]
            seed_all(settings.device, settings.seed, "model", self.number, self._passes, position)
            if self._probe:
                self._probe.begin(position, batch)
            if settings.cast_to is None:
                yield settings.place(batch)
            else:
                with settings.autocast():
                    yield settings.place(batch)
        self._is_last = False
        self._seed("after pass", self._passes)

    def backward(self, result: Output | Tensor, name: str | None = None) -> None:
        """Add a micro-batch's loss to the next update, and log it as `train/<name>/loss`."""
        output = as_output(result)
        if self._probe:
            self._probe.see_loss(output.loss)
            if self._is_repeat:  # only to be watched, so nothing is summed or logged
                with self._bench.settings.autocast(False):
                    output.loss.backward()
                return
        weight = (
            self._bench.settings.layout.micro_batch_size if output.weight is None else output.weight
        )
        weight = weight.detach().reshape(()) if isinstance(weight, Tensor) else weight
        self._means.add_output(f"train/{name}" if name else "train", output, weight)
        self._bench.gradients.backward(output.loss, weight, self._is_last)

    def update(self, *optimizers: Any, closure: Callable[[], None] | None = None) -> None:
        """Average the gradients, run `before_update`, clip, step, and drop all gradients.

        `closure` repeats the backward passes, for an optimizer that needs it, as LBFGS does.
        """
        bench, gradients = self._bench, self._bench.gradients
        if not optimizers or any(each not in gradients.optimizers for each in optimizers):
            raise UserError("step.update() takes optimizers that are in loop.steps(state={...}).")
        gradients.finish(optimizers)
        if bench.hooks.before_update or bench.hooks.around_step or not bench.is_plain:
            self.optimizer, self._updating, self._closure = (
                optimizers[0],
                optimizers,
                closure if gradients.can_repeat else None,
            )
            self._updates += 1
            self._seed("update", self._updates)
            for hook in bench.hooks.before_update:
                hook(self)
            if bench.settings.layout.processes > 1:
                self._skip = bool(collectives.all_reduce_max([self._skip])[0])
            bench.roster.check()
        if self._skip:
            gradients.skip()
        else:
            self._clip(optimizers)
            for optimizer in optimizers:
                if closure is not None and isinstance(optimizer, torch.optim.LBFGS):
                    self._step_with_closure(optimizer, closure)
                elif gradients.scaler:
                    gradients.scaler.step(optimizer)
                else:
                    bench.steppers[id(optimizer)]()
        if gradients.scaler:
            gradients.scaler.update()
        gradients.drop()

    def _clip(self, optimizers: Sequence[Any]) -> None:
        if limit := self._bench.settings.trainer.clip_grad_norm:
            gradients = self._bench.gradients
            norm = gradients.clip(optimizers, limit)
            # Under fp16 an overflow is routine, and its update is skipped.
            self._means.add("train/grad_norm", norm, norm.isfinite() if gradients.scaler else 1)

    def _step_with_closure(self, optimizer: Any, repeat: Callable[[], None]) -> None:
        gradients, calls = self._bench.gradients, 0
        if gradients.scaler:
            raise UserError("LBFGS cannot work with fp16's loss scaling. Use bf16 or fp32.")

        def evaluate() -> Tensor | None:
            nonlocal calls
            if calls:  # the first time, the gradients are already there
                gradients.drop()
                self._passes -= 1  # the same draws, or the function would change under the search
                self._means = WeightedMeans()
                repeat()
                gradients.finish([optimizer])
                self._clip([optimizer])
                self._means = self._bench.means
            calls += 1
            return gradients.loss

        optimizer.step(evaluate)
