"""The step that a job works with: its micro-batches, their backward passes, and the update."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from regkit.debug import timing
from regkit.debug.hashing import fingerprint
from regkit.debug.non_finite import Finding, Probe, any_not_finite
from regkit.engine import diagnosis
from regkit.engine.data.loader import TrainLoader
from regkit.engine.flags import FlagExchange
from regkit.engine.hooks import Hooks
from regkit.engine.means import WeightedMeans, is_on_host, with_weight
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy, Weight
from regkit.kinds.logged import log
from regkit.kinds.records import Output, Requests, Step
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.seeding import global_states
from regkit.runtime.torch_private.losses import recording_targets

_UNCUT = nullcontext()
_CUT_SHORT = (
    "step.update() comes before the last micro-batch has ended, so the update would depend on how "
    "the batch is cut. Move it below `for batch in step`, and let that loop finish."
)
_OUTSIDE = (
    "step.backward is called more than once after `for batch in step`, so regkit cannot tell which "
    "micro-batch each loss is from. Call it inside that loop, or once with the step's whole loss."
)
_UNEVEN = (
    "A collective is called in a micro-batch that other ranks have no partner for, as this step's "
    "samples do not divide evenly among them. Remove trainer.micro_batch_tokens, or raise it to "
    "twice the longest sample."
)
_NO_SPARE = (
    "This step's samples do not divide evenly among the ranks, so under FSDP some repeat a "
    "micro-batch, which regkit can leave out only in step.backward. Call that inside `for batch in "
    "step`, or raise trainer.micro_batch_tokens to twice the longest sample."
)
_SAME_DRAWS = (
    "All processes have drawn the same random numbers and computed the same loss, so all but one "
    "are wasted. Draw, and call step.backward, inside `for _ in step:`, which gives each "
    "micro-batch its own numbers."
)


class StrategyStep(Step):
    """A step whose modules, optimizers and gradients are a strategy's."""

    def __init__(self, number: int, model: Any, requests: Requests, strategy: Strategy) -> None:
        super().__init__(number, model, next(iter(strategy.optimizers), None), requests)
        self._strategy = strategy
        self._updating: Sequence[Any] = strategy.optimizers

    @property
    def modules(self) -> Sequence[Any]:
        return self._strategy.modules

    @property
    def optimizers(self) -> Sequence[Any]:
        return self._strategy.optimizers

    @property
    def gradients(self) -> Sequence[Tensor]:
        return self._strategy.gradients(self._updating)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._strategy.autocast()


class JobStep(StrategyStep):
    """What `loop.steps` yields: iterate over it, call `backward` for each, then `update`."""

    def __init__(
        self,
        number: int,
        model: Any,
        requests: Requests,
        settings: RunSettings,
        strategy: Strategy,
        loader: TrainLoader,
        means: WeightedMeans,
        hooks: Hooks,
        flags: FlagExchange,
        job_may_draw: bool,
    ) -> None:
        super().__init__(number, model, requests, strategy)
        self._settings, self._loader = settings, loader
        self._means, self._hooks, self._flags = means, hooks, flags
        self._job_may_draw = job_may_draw
        self._passes = self._updates = self._losses = 0
        self._is_last_micro_batch = self._has_skipped = False
        self._position: int | None = None
        """The micro-batch that the job is working on."""
        self._weights: dict[int | None, Weight] = {}
        """By micro-batch, the weight of its first loss in this update. None is all of them."""
        self._logged: dict[str, dict[int | None, Weight]] = {}
        """As `_weights`, for each name of a loss."""
        self._open_passes: set[int] = set()
        """The passes that have had a backward call, and not yet all their micro-batches."""
        self._rngs_before_pass: bytes | None = None
        self._reached = 0
        """The most micro-batches that a pass has yielded for this update."""
        self._closure: Callable[[], None] | None = None
        self._probe: Probe | None = None
        self._is_diagnosing = self._is_discarding = False

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's micro-batches: on the device, seeded, and under autocast.

        Going through them again gives the same batches with new draws.
        """
        batches, positions = self._load(), self._loader.positions
        if self.number == 1 and not (self._passes or self._loader.has_data):
            self._rngs_before_pass = global_states(self._settings.device)
        self._passes += 1
        layout, is_cut = self._loader.layout, self._settings.layout.count > 1
        is_uneven = layout.count % layout.processes and self._settings.trainer.batch_tokens
        try:
            with self._strategy.around_pass(layout), recording_targets() if is_cut else _UNCUT:
                for position, batch in zip(positions, batches, strict=True):
                    self._position, self._is_last_micro_batch = position, position == positions[-1]
                    if self._is_last_micro_batch:
                        self._open_passes.discard(self._passes)
                    self._reached = max(self._reached, 1 + position - positions[0])
                    self._settings.seed_rngs("model", self.number, self._passes, position)
                    if self._probe:
                        self._probe.begin(position, batch, layout.samples_in(position, position))
                    if is_uneven and self._is_last_micro_batch:
                        yield from self._last_of_uneven_pass(position, batch)
                        continue
                    with self._strategy.around_micro_batch(position):
                        yield self._strategy.place(batch)
            self._open_passes.discard(self._passes)
        finally:
            self._position, self._is_last_micro_batch = None, False
        if self._job_may_draw:
            self._settings.seed_rngs(self.number, "after pass", self._passes)

    def _last_of_uneven_pass(self, position: int, batch: Any) -> Iterator[Any]:
        """Yield the last micro-batch of a pass, and a spare one if the collectives need it.

        Some ranks have one micro-batch more than others, since each holds a single sample.
        """
        strategy, layout = self._strategy, self._loader.layout
        has_more = len(self._loader.positions) > layout.count // layout.processes
        needs_spare = strategy.forward_is_collective and not has_more
        spare = [copy.deepcopy(batch)] if needs_spare else []
        is_alone, losses_before = has_more and not strategy.forward_is_collective, self._losses
        with (
            collectives.refused(_UNEVEN) if is_alone else _UNCUT,
            strategy.around_micro_batch(position),
        ):
            yield strategy.place(batch)
        if strategy.forward_is_collective and self._losses == losses_before:
            raise UserError(_NO_SPARE)
        for each in spare:  # only to take part in the others' collectives
            self._is_discarding = True
            try:
                with strategy.discarding(), strategy.around_micro_batch(position):
                    yield strategy.place(each)
            finally:
                self._is_discarding = False

    def backward(self, result: Output | Tensor, name: str | None = None) -> None:
        """Add a micro-batch's loss to the next update, and log it as `train/<name>/loss`.

        Several losses of one micro-batch add up. A loss outside `for batch in step` counts once.
        """
        layout, position = self._loader.layout, self._position
        own = self._loader.positions if position is None else (position,)
        samples = layout.samples_in(own[0], own[-1])
        output, weight = with_weight(result, samples, layout.batch_size)
        self._losses += 1
        if self._probe:
            self._probe.see_loss(output.loss)
        if self._is_diagnosing:  # the probe only watches, so nothing is reduced or logged
            with self._strategy.autocast(False):
                output.loss.backward()
            return
        if self._is_discarding:
            self._strategy.backward(output, 0, is_last=True)
            return
        prefix, is_last = f"train/{name}" if name else "train", self._is_last_micro_batch
        if position is not None:
            if not is_last or self._settings.trainer.exact:  # which sums as a pass ends
                self._open_passes.add(self._passes)
        elif None in self._weights and self._passes and len(self._loader.positions) > 1:
            raise UserError(_OUTSIDE)
        logged = self._count(self._logged.setdefault(prefix, {}), weight)
        self._means.add_output(prefix, output, weight if logged is None else logged, samples)
        if logged is not None:  # the logged losses add up too
            self._means.add(f"{prefix}/loss", 0.0, -logged)
        counted, is_last = self._count(self._weights, weight), is_last or position is None
        self._strategy.backward(output, weight if counted is None else counted, is_last)
        if counted is not None:
            self._strategy.discount(counted)

    def _count(self, weights: dict[int | None, Weight], weight: Weight) -> Weight | None:
        """Return the weight that this loss's samples have already, or else record this one."""
        counted: Weight | None = None
        if weights and self._position is None:
            counted = sum(weights.values())
        elif None in weights:
            own, layout = self._loader.positions, self._loader.layout
            here = layout.samples_in(self._position or 0, self._position or 0)
            counted = weights[None] / (layout.samples_in(own[0], own[-1]) / here)
        elif weights:
            counted = weights.get(self._position)
        if counted is not None and (not is_on_host(counted) or counted):
            return counted
        weights[self._position] = weight
        return None

    def update(self, *optimizers: Any, closure: Callable[[], None] | None = None) -> None:
        """Average the gradients, run `before_update`, clip, step, and drop all gradients.

        `closure` repeats the backward passes, for an optimizer that needs it, as LBFGS does.
        """
        strategy, requests = self._strategy, self._requests
        if not optimizers or any(each not in strategy.optimizers for each in optimizers):
            raise UserError("update() takes optimizers that are in loop.steps(state={...}).")
        count, reached, self._reached = len(self._loader.positions), self._reached, 0
        is_summing = self._settings.trainer.exact and self._position is not None
        if self._open_passes or is_summing or 0 < reached < count:
            raise UserError(_CUT_SHORT)
        has_peers = self._settings.layout.processes > 1
        if has_peers and self.number == 1 and not (self._loader.has_data or self._updates):
            self._refuse_same_draws()
        if has_peers and not self._hooks.see_update:
            self._flags.send(in_update=True)  # nothing can ask to skip from here on
        self._reduce(optimizers)

        self.optimizer, self._updating, self._closure = optimizers[0], optimizers, closure
        self._updates += 1
        self._settings.seed_rngs(self.number, "update", self._updates)
        self._hooks.before_update(self)
        strategy.check_param_groups()
        if has_peers:
            requests.skip = bool(self._flags.agree(in_update=True).skip)

        if requests.skip:
            self._has_skipped = True
            strategy.skip()
        else:
            self._clip(optimizers)
            for optimizer in optimizers:
                if closure is not None and isinstance(optimizer, torch.optim.LBFGS):
                    self._step_with_closure(optimizer, closure)
                else:
                    strategy.step(optimizer)
        strategy.end_update()

    def _reduce(self, optimizers: Sequence[Any]) -> None:
        self._strategy.reduce_gradients(optimizers)
        self._weights, self._logged = {}, {}

    def _refuse_same_draws(self) -> None:
        """Refuse a job that draws outside a micro-batch, where all ranks have the same seeds."""
        device, strategy = self._settings.device, self._strategy
        states = self._rngs_before_pass or global_states(device)
        self._settings.seed_rngs(self.number, "start")
        has_drawn = states != global_states(device)
        losses = [float(loss) for loss, _ in strategy.pending_losses]
        # At the start, other samples may well give the same loss.
        gradients = [] if strategy.is_sharded else strategy.gradients(strategy.optimizers)
        own = has_drawn, states, losses, fingerprint(gradients)
        if all(each == own for each in collectives.gather(own)) and has_drawn:
            raise UserError(_SAME_DRAWS)

    def _load(self) -> list[Any]:
        return self._loader.micro_batches(self.number)

    def _clip(self, optimizers: Sequence[Any]) -> None:
        if limit := self._settings.trainer.clip_grad_norm:
            norm = self._strategy.clip(optimizers, limit)
            # Under fp16 an overflow is routine, and its update is skipped.
            weight = norm.isfinite() if self._strategy.scaler else 1
            self._means.add_shared("train/grad_norm", norm, weight)

    def _repeat_pass(self, closure: Callable[[], None]) -> None:
        """Run the latest pass over the micro-batches again, with the same random draws."""
        self._passes -= 1
        closure()

    def _step_with_closure(self, optimizer: Any, closure: Callable[[], None]) -> None:
        strategy, logged, calls = self._strategy, self._means, 0
        if strategy.scaler:
            raise UserError("LBFGS cannot work with fp16's loss scaling. Use bf16 or fp32.")

        def evaluate() -> Tensor | None:
            nonlocal calls
            if calls:  # the first time, the gradients are already there
                strategy.zero_grad()
                self._repeat_pass(closure)
                self._reduce([optimizer])
                self._clip([optimizer])
            calls += 1
            return strategy.loss

        self._means = WeightedMeans()  # the line search's losses are not logged
        strategy.step(optimizer, evaluate)
        self._means = logged

    def finish(self) -> None:
        """Not public. End the step, once the job has done its part."""
        self._load()  # even if the job had no use for it, so that the data keeps pace
        self._closure = None

    def stop_and_skip_requests(self) -> tuple[bool, bool]:
        """Not public. Return whether this rank has asked to stop, and to skip."""
        return self._requests.stop, self._requests.skip

    def refuse_late_skip(self) -> None:
        """Not public. Refuse a request to skip that came after the update."""
        if self._updates and not self._has_skipped:
            raise UserError(
                "step.skip() was called after the update, and has no effect there. Call it in "
                "before_update, or before the yield of around_step."
            )

    # What hooks read. `Step` documents each.

    @property
    def indices(self) -> Sequence[int]:
        return self._loader.indices(self.number)

    @property
    def loss(self) -> Tensor | None:
        return self._strategy.loss

    @property
    def weight(self) -> Tensor | None:
        return self._strategy.weight

    def is_finite(self) -> bool:
        if (loss := self.loss) is not None and not math.isfinite(loss):
            return False
        is_bad = not self._strategy.scaler and any_not_finite(self.gradients)
        if self._strategy.is_sharded:
            return not collectives.all_reduce_max([is_bad])[0]
        return not is_bad

    def explain_non_finite(self) -> str:
        findings, was_watched = self._find_non_finite()
        processes = self._probe.processes if self._probe else self._settings.layout.processes
        report = diagnosis.explain(self, findings, was_watched, self._loader.layout, processes)
        if self._probe:
            self._probe.on_report(report)
        return report

    def _find_non_finite(self) -> tuple[dict[int, Finding], bool]:
        """Return this rank's findings by micro-batch, and whether a probe watched the modules."""
        if self._probe:
            return self._probe.findings, True
        if self._closure is None or not self._strategy.can_repeat:
            return diagnosis.from_losses(self._loader.positions, self._strategy.own_losses), False
        with self.probed() as probe, diagnosis.without_side_effects(self.modules):
            self._is_diagnosing = True
            try:
                self._repeat_pass(self._closure)
            finally:
                self._is_diagnosing = False
        return probe.findings, True

    # For replay and verify.

    @contextmanager
    def probed(self) -> Iterator[Probe]:
        """Not public. Watch the passes in the block for values that are not finite."""
        self._probe = Probe(self.modules, self._settings.layout.processes)
        try:
            with self._probe.attached():
                yield self._probe
        finally:
            self._probe = None

    def peek_batches(self) -> list[Any]:
        """Not public. Return this rank's micro-batches, at the start of the step."""
        batches = self._load()
        self._settings.seed_rngs(self.number, "start")  # loading has reseeded them
        return batches


class TimedStep(JobStep):
    """The step under `debug.timing`, so that other runs pay nothing for it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._forward: timing.Span | None = None

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        span = timing.new_span(name)
        try:
            yield
        finally:
            self._seconds[name] += span.end()

    def _end_forward(self) -> None:
        if self._forward:
            self._seconds["forward"] += self._forward.end()
            self._forward = None

    def _load(self) -> list[Any]:
        if "data" in self._seconds:
            return super()._load()
        with self._span("data"):
            return super()._load()

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            self._forward = timing.new_span("forward")
            try:
                yield batch
            finally:
                self._end_forward()

    def backward(self, *arguments: Any, **options: Any) -> None:
        self._end_forward()
        with self._span("backward"):
            super().backward(*arguments, **options)

    def update(self, *arguments: Any, **options: Any) -> None:
        with self._span("update"):
            super().update(*arguments, **options)

    def finish(self) -> None:
        super().finish()
        for name, seconds in self._seconds.items():
            log(timing.PREFIX + name, seconds)
