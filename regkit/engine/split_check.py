"""Refuses a loss whose update would depend on how the batch is cut into micro-batches.

The job takes trial steps: one on a few samples, and one on each part of them. The whole's gradient
has to be the weighted mean of the parts'. A snapshot undoes each trial.
"""

import copy
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regkit.engine.data.fetching import Fetcher
from regkit.engine.data.trial_samples import varied_samples
from regkit.engine.independence import ConstantDraws, without_batch_statistics
from regkit.engine.means import weighed
from regkit.engine.snapshot import RestoreError, Snapshot, UntestableError, unobserved
from regkit.engine.strategies.base import Strategy
from regkit.kinds import timeline
from regkit.kinds.records import Output, Requests, Step
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.active import heartbeat
from regkit.runtime.torch_private.losses import noting_targets
from regkit.weights.shards import local

_MOST_SAMPLES, _SINGLES = 8, 4
_TOLERANCE = 1e-4
_NOISE_TRIALS, _NOISE_MARGIN = 6, 5
_VALUES_PER_TENSOR = 1024
_FP16_SCALE = 1024.0
_log = logging.getLogger(__name__)

_CAUSES = {
    "sum": "It is a sum over its samples, and regkit takes a loss for a mean. Return "
    'regkit.Output(loss, reduction="sum").',
    "weight": "It is a mean over something other than samples, such as tokens or class weights. "
    "Return regkit.Output(loss, weight=N), where N is what it divides by, such as mask.sum().",
    "joined": "The job makes it of several micro-batches. Call step.backward for each of them, "
    "inside `for batch in step`.",
    "together": "Its samples affect one another, as in a contrastive, Dice or root loss, or its "
    "terms are means over different things. Set whole_batch = True on the task, and remove "
    "trainer.micro_batch_size. On several processes, also gather what the loss compares, with "
    "regkit.dist.gather_tensor.",
}
_CAUSES["unknown"] = f"One of two things is the case. {_CAUSES['weight']} Or: {_CAUSES['together']}"


@dataclass
class _Update:
    """What one `step.update` has got."""

    loss: float
    weight: float
    gradients: dict[int, Tensor]
    """Some values of each, by its parameter's id."""
    rounding: float

    def vector(self, like: Mapping[int, Tensor]) -> Tensor:
        """Return the gradients of the parameters in `like` or, without any, the loss."""
        if not like:
            return torch.tensor([self.loss], dtype=torch.float64, device="cpu")
        return torch.cat([self.gradients.get(key, 0 * each) for key, each in like.items()])


class TrialStep(Step):
    """A step whose updates are recorded and not applied. Its micro-batches are all the same."""

    def __init__(
        self, strategy: Strategy, parameters: list[Tensor], batches: list[Any], samples: int
    ) -> None:
        model, optimizer = (next(iter(e), None) for e in (strategy.modules, strategy.optimizers))
        super().__init__(1, model, optimizer, Requests())
        self._strategy, self._parameters = strategy, parameters
        self._batches, self._samples = batches, samples
        self._is_in_pass = self.has_loss_in_pass = False
        self._losses: list[tuple[Tensor, float]] = []
        self._loss: Tensor | None = None
        self.updates: list[_Update] = []

    def __iter__(self) -> Iterator[Any]:
        self._is_in_pass = True
        for batch in self._batches:
            with self._strategy.autocast():
                yield self._strategy.place(copy.deepcopy(batch))
        self._is_in_pass = False

    def backward(self, result: Output | Tensor, name: str | None = None) -> None:
        output, weight = weighed(result, self._samples, self._strategy.settings.layout.batch_size)
        self.has_loss_in_pass |= self._is_in_pass
        self._losses.append((output.loss.detach(), float(weight)))
        if output.loss.requires_grad and self._strategy.can_repeat:
            with self._strategy.autocast(False):
                (output.loss * (_FP16_SCALE if self._strategy.scaler else 1)).backward()

    def update(self, *optimizers: Any, closure: Any = None) -> None:
        losses, self._losses = self._losses, []
        self._loss = torch.stack([loss.float() for loss, _ in losses]).sum()
        reached = {id(p): local(p.grad) for p in self._parameters if p.grad is not None}
        dtypes = {each.dtype for each in (*reached.values(), *(loss for loss, _ in losses))}
        rounding = max(torch.finfo(each).eps for each in dtypes)
        gradients = {key: some_values(each) for key, each in reached.items()}
        weight = next((weight for _, weight in losses if weight), 0)
        self.updates.append(_Update(float(self._loss), weight, gradients, rounding))
        for parameter in self._parameters:
            parameter.grad = None

    @property
    def loss(self) -> Tensor | None:
        return self._loss

    @property
    def indices(self) -> Sequence[int]:
        return range(self._samples)

    @property
    def modules(self) -> Sequence[Any]:
        return self._strategy.modules

    @property
    def optimizers(self) -> Sequence[Any]:
        return self._strategy.optimizers


def some_values(gradient: Tensor) -> Tensor:
    """Return evenly spaced values, scaled to have about the norm of them all."""
    flat = (gradient.to_dense() if gradient.is_sparse else gradient).flatten()
    stride = len(flat) // _VALUES_PER_TENSOR | 1  # odd, so as not to stay in one column
    values: Tensor = flat[::stride].real.cpu().double() * stride**0.5
    return values


class SplitCheck:
    """All ranks run the same trials, so collectives in a forward pass find their partners."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._settings = strategy, strategy.settings
        # Two samples are more than a micro-batch of one, so then few activations are kept.
        self._size = max(2, min(_MOST_SAMPLES, self._settings.layout.micro_batch_size))
        self._has_communicated = False
        self._joins_micro_batches = False
        """The job makes one loss of several micro-batches, so its trials get each batch twice."""
        self.refusal: str | None = None
        self.untested: str | None = "the job takes no step"

    def steps(
        self, holders: Mapping[str, Any], fetcher: Fetcher, sampler: Any
    ) -> Generator[TrialStep, None, None]:
        """Yield the trial steps. `holders` has the parts that they may change."""
        with timeline.at(self._settings.timeline):
            samples = varied_samples(fetcher, sampler, self._settings.total_steps)
        self._collate = fetcher.collate
        self._snapshot = Snapshot({**holders, "collate": fetcher.collate})
        self._snapshot.require_no_iterators()
        self.untested = "its trials gave no finite loss"
        # Single samples show any difference in weight, which larger parts may average out.
        count = min(self._size, _SINGLES) - 1
        groups = (samples[:1] + samples[n : n + count] for n in range(1, _SINGLES, count))
        rounds = [(1, 0.37, [[each] for each in group]) for group in groups]
        # A term may begin late in the run, and a mask may keep only the draws below a rate.
        others, half = samples[::-1][: self._size], min(len(samples), self._size) // 2
        rounds.append((self._settings.total_steps, 0.07, [others[:half], others[half:]]))
        try:
            for step, self._drawn, cut in rounds:
                if len(cut) > 1 and all(cut) and not self.refusal:
                    with timeline.at(self._settings.timeline, step):
                        yield from self._compare(cut)
        finally:
            self._snapshot.restore()

    def _compare(self, cut: list[list[Any]]) -> Generator[TrialStep, None, None]:
        samples = [each for part in cut for each in part]
        wholes = yield from self._step(samples)
        if self._has_communicated and self._settings.layout.count == world.current().size:
            self.untested = None  # the job puts the ranks' samples together by itself
            return
        copies = 2 if self._joins_micro_batches else 1
        by_part = []
        for part in cut:
            by_part.append((yield from self._step(part, copies=copies)))
        for number, (whole, *parts) in enumerate(zip(wholes, *by_part, strict=False)):
            parts = [each for each in parts if each.weight]
            total = sum(each.weight for each in parts)
            updates = (whole, *parts)
            like = {key: values for each in updates for key, values in each.gradients.items()}
            # fp16 may overflow, and a model may have no gradient yet.
            like = like if all(0 < e.vector(like).norm() < math.inf for e in updates) else {}
            target, *vectors = (each.vector(like) for each in updates)
            terms = [v * each.weight / total for v, each in zip(vectors, parts, strict=True)]
            scale = max(float(target.norm()), sum(float(each.norm()) for each in terms), 1e-30)
            gap = self._largest(float((target - sum(terms)).norm()) / scale)
            if not (parts and gap < math.inf):
                continue
            self.untested = None
            allowed = tolerance = max(_TOLERANCE, 4 * whole.rounding)
            # Rounding, draws from NumPy, or state that a job keeps in its variables may explain it.
            for seed in range(1, _NOISE_TRIALS + 1):
                if gap <= allowed:
                    break
                again = (yield from self._step(samples, seed))[number].vector(like)
                noise = self._largest(float((again - target).norm()) / scale)
                allowed = max(allowed, tolerance + _NOISE_MARGIN * noise)
            if gap > allowed:
                cause = _cause(target, vectors, min(allowed, gap / 2) * scale)
                self.refusal = self._message(gap, len(samples), "joined" if copies > 1 else cause)
                return

    def _largest(self, gap: float) -> float:
        gap = math.inf if math.isnan(gap) else gap
        return max(collectives.gather(gap)) if self._strategy.is_sharded else gap

    def _step(
        self, samples: list[Any], seed: int = 0, copies: int = 1
    ) -> Generator[TrialStep, None, list[_Update]]:
        """With a `seed`, the trial shows how much the result varies for other reasons."""
        heartbeat.count += 1
        self._settings.seed_rngs("split check", seed)
        draws, messages = ConstantDraws(self._drawn, adds_rounding=bool(seed)), heartbeat.count
        try:
            with ExitStack() as stack:
                parameters = stack.enter_context(self._trained_parameters())
                stack.enter_context(without_batch_statistics(self._snapshot.modules.values()))
                for context in (noting_targets(), self._snapshot, draws):
                    stack.enter_context(context)
                batches = [self._collate(copy.deepcopy(samples))] * copies
                yield (
                    step := TrialStep(self._strategy, parameters, batches, copies * len(samples))
                )
        finally:
            self._snapshot.restore(with_rngs=False)
        self._has_communicated |= heartbeat.count > messages
        self._has_communicated |= draws.has_communicated and not self._strategy.is_sharded
        layout = self._settings.layout
        self._joins_micro_batches = not step.has_loss_in_pass and layout.count > layout.processes
        return step.updates

    @contextmanager
    def _trained_parameters(self) -> Iterator[list[Tensor]]:
        """Yield those whose gradients are compared, and keep memory within that of training."""
        strategy = self._strategy
        by_module = [[p for p in m.parameters() if p.requires_grad] for m in strategy.modules]
        is_too_large = self._size > self._settings.layout.micro_batch_size
        if is_too_large and not strategy.is_sharded:
            for parameter in (p for own in by_module for p in own[:-2]):
                parameter.requires_grad_(False)  # until the snapshot is restored
        has_gradients = strategy.can_repeat and not (is_too_large and strategy.is_sharded)
        with torch.set_grad_enabled(has_gradients):
            yield list({id(p): p for own in by_module for p in own if p.requires_grad}.values())

    def _message(self, gap: float, samples: int, cause: str) -> str:
        return (
            f"The update would depend on how the batch is cut. A step has {self._settings.layout}, "
            f"and a trial on {samples} samples is {100 * gap:.2g}% off when they are cut. "
            f"The cause is the loss. {_CAUSES[cause]}\n"
            "If a loss for each micro-batch is what you mean, set "
            "trainer.loss_per_micro_batch=true."
        )

    def run(self, take_steps: Callable[[], None]) -> bool:
        """Call a function that goes through `steps`. Refuse, or return whether the loss passed."""
        try:
            with unobserved():
                take_steps()
        except UntestableError as error:
            self.untested = str(error)
        except Exception as error:
            # A sharded model would be left in the middle of a pass.
            if self._strategy.is_sharded or isinstance(error, RestoreError):
                raise
            self.untested = self.untested and f"a trial raised {type(error).__name__}"
            _log.info("A trial of the loss raised:", exc_info=True, extra={"file_only": True})
        for refusal in filter(None, collectives.gather(self.refusal)):
            raise UserError(refusal)
        if self.untested and world.current().rank == 0:
            _log.warning(
                f"The loss could not be tested on a cut batch, since {self.untested}. "
                "`regkit verify` compares the run with an uncut one."
            )
        return not self.untested

    def run_task(self, holders: Mapping[str, Any], fetcher: Fetcher, sampler: Any) -> bool:
        """Test the loss of the `task` among the holders, on their `model`."""

        def take_steps() -> None:
            with closing(self.steps(holders, fetcher, sampler)) as steps:
                for step in steps:
                    for batch in step:
                        step.backward(holders["task"].step(holders["model"], batch))
                    step.update()

        return self.run(take_steps)


def _cause(whole: Tensor, parts: list[Tensor], allowed: float) -> str:
    if (whole - sum(parts)).norm() <= allowed:
        return "sum"
    # The weights, summing to 1, with which the parts come closest to the whole.
    others, rest = torch.stack(parts, 1) - parts[0][:, None], whole - parts[0]
    if (others @ (others.pinverse(1e-9) @ rest) - rest).norm() > allowed:
        return "together"
    return "weight" if len(whole) >= len(parts) else "unknown"
