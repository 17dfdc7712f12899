"""Refuses a loss whose update would depend on how the batch is cut into micro-batches.

The job takes trial steps: one on a few samples, and one on each part of them. The whole's gradient
has to be the weighted mean of the parts'. A snapshot undoes each trial. A task's loss is tested
again as the run goes on, since a term may have no effect at the start.

An evaluation cuts its data into batches in any run, so the same trials test its loss and scores.
"""

import copy
import itertools
import logging
import math
import random
import shlex
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regkit.engine.data.fetching import Fetcher
from regkit.engine.data.trial_samples import varied_samples
from regkit.engine.independence import ConstantDraws, constant_host_draws, without_batch_statistics
from regkit.engine.means import weighted_metrics, with_weight
from regkit.engine.score_check import Scores, refusal_of_scores
from regkit.engine.snapshot import RestoreError, Snapshot, UntestableError, unobserved
from regkit.engine.step import StrategyStep
from regkit.engine.strategies.base import Strategy
from regkit.kinds import timeline
from regkit.kinds.goal import is_score
from regkit.kinds.records import Output, Requests
from regkit.registry.errors import UserError
from regkit.runs.text import show_path
from regkit.runtime import collectives, devices, world
from regkit.runtime.active import heartbeat
from regkit.runtime.torch_private.dispatch import tree_leaves
from regkit.runtime.torch_private.losses import recording_targets
from regkit.weights.shards import local

_MOST_SAMPLES, _SINGLES = 8, 4
_SAMPLES_PER_RETEST, _MOST_RETEST_ROUNDS = 10_000, 4
"""A run gets one round of later trials for each so many samples that it has trained on."""
_TOLERANCE, _LEAST_EVALUATION_GAP = 1e-4, 3e-2
_NOISE_TRIALS, _NOISE_MARGIN, _MOST_NOISE = 6, 5, 0.3
_VALUES_PER_TENSOR = 1024
_FP16_SCALE, _FP8_ROUNDING = 1024.0, 0.05
_log = logging.getLogger(__name__)
_Values = Mapping[int, Tensor]
"""Some values of each gradient, by its parameter's id."""

_CAUSES = {
    "sum": "It is a sum over its samples, and regkit takes a loss for a mean. Return "
    'regkit.Output(loss, reduction="sum").',
    "weight": "It is a mean over something other than samples, such as tokens or class weights. "
    "Return regkit.Output(loss, weight=N), where N is what it divides by, such as mask.sum(). "
    "If there is no such number, the task needs whole_batch.",
    "joined": "The job makes it of several micro-batches. Call step.backward for each of them, "
    "inside `for batch in step`.",
    "together": "Its samples affect one another, as in a contrastive, Dice or root loss or through "
    "padding that the model sees, or its terms are means over different things. "
    "Remove trainer.micro_batch_size and, if it is a "
    "task's, set whole_batch = True on that. On several processes, also gather what the loss "
    "compares, with regkit.dist.gather_tensor.",
}
_CAUSES["unknown"] = f"One of two things is the case. {_CAUSES['weight']} Or: {_CAUSES['together']}"


@dataclass
class _Update:
    """The loss, the weight and the gradients at one `step.update`."""

    loss: float
    weight: float
    gradients: _Values
    rounding: float
    scores: Mapping[str, tuple[float, float]]
    """The value and the weight of each score that is a plain number."""

    def vector(self, like: _Values) -> Tensor:
        """Return the gradients of the parameters in `like` or, without any, the loss."""
        if not like:
            return torch.tensor([self.loss], dtype=torch.float64, device="cpu")
        return torch.cat([self.gradients.get(key, 0 * each) for key, each in like.items()])


@dataclass
class _Round:
    parts: list[list[Any]]
    step: int
    drawn: float = 0.07
    """What torch's random operators return. A mask may keep only low draws."""
    has_gradients: bool = True
    has_masks: bool = False
    """Each sample gets uniform draws of its own."""
    is_evaluation: bool = False

    @property
    def samples(self) -> list[Any]:
        return [each for part in self.parts for each in part]


class TrialStep(StrategyStep):
    """A step whose updates are recorded and not applied. Each batch has so many `samples`."""

    def __init__(
        self, strategy: Strategy, parameters: list[Tensor], batches: list[Any], samples: int
    ) -> None:
        model = next(iter(strategy.modules), None)
        super().__init__(timeline.now.step, model, Requests(), strategy)
        self._parameters, self._batches, self._samples = parameters, batches, samples
        self._is_in_pass = self.has_loss_in_pass = False
        self._losses: list[tuple[Tensor, float]] = []
        self._loss: Tensor | None = None
        self._scores: dict[str, tuple[float, float]] = {}
        self.updates: list[_Update] = []

    def __iter__(self) -> Iterator[Any]:
        self._is_in_pass = True
        for batch in self._batches:
            with self._strategy.autocast():
                yield self._strategy.place(copy.deepcopy(batch))
        self._is_in_pass = False

    def backward(self, result: Output | Tensor, name: str | None = None) -> None:
        samples = self._samples * (1 if self._is_in_pass else len(self._batches))
        output, weight = with_weight(result, samples, self._strategy.settings.layout.batch_size)
        self.has_loss_in_pass |= self._is_in_pass
        self._losses.append((output.loss.detach(), float(weight)))
        for metric, value, its_weight in weighted_metrics(output, samples):
            if is_score(metric) and not hasattr(value, "compute"):
                self._scores[metric] = float(torch.as_tensor(value).detach()), float(its_weight)
        if output.loss.requires_grad and self._strategy.can_repeat:
            with self._strategy.autocast(False):
                (output.loss * (_FP16_SCALE if self._strategy.scaler else 1)).backward()

    def update(self, *optimizers: Any, closure: Any = None) -> None:
        losses, self._losses = self._losses, []
        self._loss = torch.stack([loss.float() for loss, _ in losses]).sum()
        reached = {id(p): local(p.grad) for p in self._parameters if p.grad is not None}
        dtypes = {each.dtype for each in (*reached.values(), *(loss for loss, _ in losses))}
        rounding = max(torch.finfo(each).eps for each in dtypes)
        if self._strategy.settings.trainer.accelerate.fp8 is not None:  # scaled for each batch
            rounding = _FP8_ROUNDING
        gradients = {key: some_values(each) for key, each in reached.items()}
        weight = next((weight for _, weight in losses if weight), 0)
        scores, self._scores = self._scores, {}
        self.updates.append(_Update(float(self._loss), weight, gradients, rounding, scores))
        for parameter in self._parameters:
            parameter.grad = None

    @property
    def loss(self) -> Tensor | None:
        return self._loss

    @property
    def weight(self) -> Tensor | None:
        return torch.tensor(self.updates[-1].weight) if self.updates else None

    def is_finite(self) -> bool:
        return True

    @property
    def indices(self) -> Sequence[int]:
        return range(self._samples)


def some_values(gradient: Tensor) -> Tensor:
    """Return evenly spaced values, scaled to have about the norm of them all."""
    flat = (gradient.to_dense() if gradient.is_sparse else gradient).flatten()
    stride = len(flat) // _VALUES_PER_TENSOR | 1  # odd, so as not to stay in one column
    values: Tensor = flat[::stride].real.cpu().double() * stride**0.5
    return values


class SplitCheck:
    """Runs the trials. All ranks run the same ones, so a forward pass's collectives match."""

    def __init__(self, strategy: Strategy, tests_scores: bool = False) -> None:
        self._strategy, self._settings = strategy, strategy.settings
        self._cuts_step, self._tests_scores = self._settings.layout.count > 1, tests_scores
        self._round = _Round([], 0)
        self._micro = self._settings.layout.micro_batch_size
        self._is_cautious = False
        """True in the retry, for code that fails on single samples or with frozen layers."""
        self._has_communicated = self._has_loss_in_pass = self._has_masks = False
        self._has_begun, self._is_testable = False, True
        self._samples: list[Any] = []
        self._steps_done = 0
        """The steps before this test, or 0 for the first test of an attempt."""
        self.refusal: str | None = None
        self.untested: str | None = None

    def steps(
        self, holders: Mapping[str, Any], fetcher: Fetcher, sampler: Any
    ) -> Generator[TrialStep, None, None]:
        """Yield the trial steps. `holders` has the parts that they may change."""
        line = self._settings.timeline
        with timeline.at(line):
            self._samples = self._samples or varied_samples(fetcher, sampler, line.total_steps)
        self._collate = fetcher.collate
        self._snapshot = Snapshot({**holders, "collate": fetcher.collate})
        too_long = self._snapshot.enter_long_containers(tuple(holders))
        if too_long and self._steps_done:  # before the first step, it is taken for data
            raise UntestableError(f"{too_long} is too long to put back after a trial")
        self._snapshot.require_no_iterators()
        self._has_begun, self.untested, done = True, None, self._steps_done
        try:
            for each in self._rounds_of_losses(done) if done else self._rounds(self._samples):
                self._round = each
                with timeline.at(line, each.step):
                    yield from self._test_round()
                if self.refusal:
                    return
            if self._tests_scores and not done:
                with timeline.at(line, line.total_steps):
                    yield from self._test_scores()
        finally:
            self._snapshot.restore()

    def _rounds(self, samples: list[Any]) -> Iterator[_Round]:
        # Small parts show any difference in weight, which larger ones may average out.
        size = min(2, self._micro) if self._is_cautious else 1
        first, *others = (samples[n : n + size] for n in range(0, len(samples) - size + 1, size))
        count = max(2, min(self._micro // size, _SINGLES)) - 1
        for start in range(0, min(len(others), _SINGLES - 1), count):
            yield _Round([first, *others[start : start + count]], step=1, drawn=0.37)
        # A term may begin late or come every so many steps.
        total = self._settings.total_steps
        late = max(range(total, max(total // 2, total - 240), -1), key=lambda n: math.gcd(n, 240))
        half = max(size, min(_MOST_SAMPLES, self._micro, len(samples)) // 2)
        if len(samples) >= 2 * half:
            first, second = samples[-half:], samples[-2 * half : -half]
            # One sample is in both, for a term on pairs with the same label.
            yield _Round([first, second[1:] + first[:1] if half > 1 else second], late)
            if self._has_masks:
                yield _Round([first, second], late, has_masks=True)
        if self._micro < 3:  # a term may need three samples
            yield from self._rounds_of_losses(late)

    def _rounds_of_losses(self, step: int) -> Iterator[_Round]:
        """Yield rounds that compare losses. Their uneven cut exposes a mean over some samples."""
        size = min(2, self._micro) if self._is_cautious else 1
        count = max(size + 2, min(self._micro, _MOST_SAMPLES))
        count = min(count, self._settings.layout.batch_size, len(self._samples))
        samples = random.Random(step).sample(self._samples, len(self._samples))
        rounds = max(1, min(self._retest_budget(self._steps_done), _MOST_RETEST_ROUNDS))
        for start in range(0, len(samples) - count + 1, count)[:rounds]:
            if rest := samples[start + size : start + count]:
                yield _Round([samples[start : start + size], rest], step, has_gradients=False)

    def _retest_budget(self, step: int) -> int:
        return step * self._settings.layout.batch_size // _SAMPLES_PER_RETEST

    def _test_round(self) -> Generator[TrialStep, None, None]:
        layout, parts, samples = self._settings.layout, self._round.parts, self._round.samples
        wholes = yield from self._step([samples])
        if self._has_communicated and layout.count == layout.processes:
            others = samples[:1] * len(samples) if world.current().rank else samples
            again = yield from self._step([others])
            pairs = zip(wholes, again, strict=False)
            is_own = all(math.isclose(a.loss, b.loss, rel_tol=1e-6) for a, b in pairs)
            if not collectives.broadcast(is_own):
                return  # the job puts the ranks' samples together by itself
        if layout.count > layout.processes and not self._has_loss_in_pass:
            if len(parts[0]) == len(parts[-1]):  # as a step's micro-batches are
                yield from self._compare(wholes, [(yield from self._step(parts))], cause="joined")
            if self.refusal or layout.processes == 1:
                return
        by_part = []
        for part in parts:
            by_part.append((yield from self._step([part])))
        yield from self._compare(wholes, by_part)

    def _test_scores(self) -> Generator[TrialStep, None, None]:
        """Refuse a score that is not a mean in eval mode, as an RMSE or an F1 is not."""
        size = 2 if self._is_cautious else 1
        samples = self._samples[: size * max(3, min(self._micro // size, _SINGLES))]
        parts = [samples[start : start + size] for start in range(0, len(samples), size)]
        self._round = _Round(parts, 0, has_gradients=False, is_evaluation=True)
        updates = []
        for part in (samples, *parts):
            updates += yield from self._step([part])
        tolerance = 1e-3 if self._settings.trainer.precision == "fp32" else 2e-2
        whole, *cut = (Scores(each.loss, each.weight, each.scores) for each in updates)
        self.refusal = refusal_of_scores(whole, cut, tolerance)

    def _compare(
        self, wholes: list[_Update], by_part: list[list[_Update]], cause: str | None = None
    ) -> Generator[TrialStep, None, None]:
        """Compare the gradient, and then the loss, of each of a step's updates with its parts'."""
        for number, (whole, *parts) in enumerate(zip(wholes, *by_part, strict=False)):
            parts = [each for each in parts if each.weight]
            reached = {key: v for each in (whole, *parts) for key, v in each.gradients.items()}
            for like in [reached, {}] if reached else [{}]:
                if parts and not self.refusal:
                    yield from self._compare_vectors(number, whole, parts, like, cause)

    def _compare_vectors(
        self, number: int, whole: _Update, parts: list[_Update], like: _Values, cause: str | None
    ) -> Generator[TrialStep, None, None]:
        target, *vectors = (each.vector(like) for each in (whole, *parts))
        total = sum(each.weight for each in parts)
        terms = [v * each.weight / total for v, each in zip(vectors, parts, strict=True)]
        scale = max(float(target.norm()), sum(float(each.norm()) for each in terms), 1e-30)
        gap = self._largest(float((target - sum(terms)).norm()) / scale)
        if gap == math.inf:
            if not (like or self._round.has_masks):  # a gradient may overflow in fp16
                self.untested = "a trial's loss is NaN or infinite"
                # As for a mean of nothing.
                if self._is_cautious and self._cuts_step and math.isfinite(whole.loss):
                    self.refusal = self._message("is not finite", "unknown")
            return
        allowed = tolerance = max(_TOLERANCE, 4 * whole.rounding)
        if not like and (self._steps_done or whole.gradients):
            # A loss near 0, such as `1 - cosine.mean()`, has the rounding of its larger terms.
            allowed = max(allowed, (tolerance if self._steps_done else 4 * whole.rounding) / scale)
        # Rounding, draws from NumPy, or state in a job's variables may explain a gap.
        for seed in range(1, _NOISE_TRIALS * (1 if like else 2) + 1):
            if gap <= allowed:
                break
            # So may state that a task has kept for each row of a batch, as an RNN's does.
            samples = self._round.samples
            shift = seed % len(samples) if self._steps_done else 0
            again = yield from self._step([samples[shift:] + samples[:shift]], seed)
            noise = float((again[number].vector(like) - target).norm()) / scale
            allowed = max(allowed, tolerance + _NOISE_MARGIN * self._largest(noise))
        if gap > allowed:
            cause = cause or _cause(target, vectors, min(allowed, gap / 2) * scale)
            # A mask's rows may not be the samples, so only a gap that weights explain counts.
            is_refused = cause == "weight" or not self._round.has_masks
            if not self._cuts_step:
                # Any loop evaluates a contrastive or a root loss batch by batch. Weights also
                # explain a small gap of the latter.
                is_refused = cause == "weight" and gap > _LEAST_EVALUATION_GAP
            if is_refused:
                self.refusal = self._message(f"is {100 * gap:.3g}% off", cause)
        elif gap > _MOST_NOISE and (like or not whole.gradients) and self._is_first_without_masks:
            self.untested = "random draws outweigh the difference"

    @property
    def _is_first_without_masks(self) -> bool:
        return not (self._steps_done or self._round.has_masks)

    def _largest(self, gap: float) -> float:
        gap = math.inf if math.isnan(gap) else gap
        return max(collectives.gather(gap)) if self._strategy.is_sharded else gap

    def _step(
        self, micro_batches: list[list[Any]], seed: int = 0
    ) -> Generator[TrialStep, None, list[_Update]]:
        """Yield one trial step, and return its updates. With a `seed`, it measures the noise."""
        heartbeat.count += 1
        self._settings.seed_rngs("split check", seed)
        draws, messages = ConstantDraws(self._round.drawn, bool(seed)), heartbeat.count
        try:
            with ExitStack() as stack:
                stack.enter_context(self._snapshot)
                stack.enter_context(self._snapshot.large_arrays_locked())
                parameters = stack.enter_context(self._trained_parameters())
                stack.enter_context(without_batch_statistics(self._snapshot.modules.values()))
                for module in self._snapshot.modules.values() if self._round.is_evaluation else ():
                    stack.callback(setattr, module, "training", module.training)
                    module.training = False
                stack.enter_context(recording_targets(as_if_compiled=True))
                calls = stack.enter_context(constant_host_draws())
                stack.enter_context(draws)
                if self._round.has_masks:
                    draws.rows = self._rows_of(micro_batches[0])
                batches = [self._collate(copy.deepcopy(each)) for each in micro_batches]
                if (calls or draws.count) and not self._round.has_masks:
                    batches = list(map(self._cut_after_mixing, micro_batches, batches))
                step = TrialStep(self._strategy, parameters, batches, len(micro_batches[0]))
                yield step
        finally:
            self._snapshot.restore(with_rngs=False)
        self._has_communicated |= heartbeat.count > messages
        self._has_communicated |= draws.has_communicated and not self._strategy.is_sharded
        self._has_masks |= draws.may_have_masked
        self._has_loss_in_pass = step.has_loss_in_pass
        return step.updates

    def _rows_of(self, part: list[Any]) -> range:
        """Return where a part, or the whole, lies among the round's samples."""
        before = itertools.takewhile(lambda each: each is not part, self._round.parts)
        start = sum(map(len, before)) % len(self._round.samples)
        return range(start, start + len(part))

    def _cut_after_mixing(self, part: list[Any], collated: Any) -> Any:
        """Return a part's rows of the whole batch, since a `collate` that draws may be a mixup."""
        samples, own = self._round.samples, self._rows_of(part)
        if len(own) == len(samples):
            return collated

        def rows(tensor: Tensor) -> Tensor:
            return tensor[own.start : own.stop] if tensor.shape[:1] == (len(samples),) else tensor

        def form(batch: Any) -> list[Any]:
            return [getattr(each, "shape", None) for each in tree_leaves(batch)]

        cut = devices.map_tensors(rows, self._collate(copy.deepcopy(samples)))
        return cut if form(cut) == form(collated) and None not in form(cut) else collated

    @contextmanager
    def _trained_parameters(self) -> Iterator[list[Tensor]]:
        """Yield the parameters whose gradients are compared. The snapshot undoes the changes."""
        strategy, is_too_large = self._strategy, len(self._round.samples) > self._micro
        by_module = [[p for p in m.parameters() if p.requires_grad] for m in strategy.modules]
        for own in () if strategy.is_sharded else by_module:
            for parameter in (p for p in own if p.ndim > 1 and not p.any()):
                # Behind zeros, as in a new head or adapter, a term would have no gradient.
                generator = torch.Generator().manual_seed(0)
                noise = torch.randn(parameter.shape, generator=generator, device="cpu")
                parameter.detach().copy_(noise * parameter[0].numel() ** -0.5 / 4)
            kept = own[-2:] if self._round.has_gradients else []
            is_spared = self._is_cautious or (kept and not is_too_large)
            for parameter in () if is_spared else own[: len(own) - len(kept)]:
                parameter.requires_grad_(False)  # so that only the last activations are kept
        has_gradients = strategy.can_repeat and not (is_too_large and strategy.is_sharded)
        with torch.set_grad_enabled(has_gradients):
            yield list({id(p): p for own in by_module for p in own if p.requires_grad}.values())

    def _message(self, what: str, cause: str) -> str:
        harm = (
            f"The update would depend on how the batch is cut. A step has {self._settings.layout},"
            if self._cuts_step
            else "The loss of an evaluation would depend on its batch size. It has several batches,"
        )
        return (
            f"{harm} and a trial on {len(self._round.samples)} samples {what} when they are cut. "
            f"Look at the loss. {_CAUSES[cause]}\n"
            "If a loss for each micro-batch is what you mean, set "
            "trainer.loss_per_micro_batch=true."
        )

    def run(self, take_steps: Callable[[], None]) -> bool:
        """Call a function that goes through `steps`. Refuse, or return whether the loss passed."""
        if refusal := self._find_refusal(take_steps):
            raise UserError(refusal)
        self._give_up_if_untested()
        return not self.untested

    def _give_up_if_untested(self) -> None:
        self._is_testable = not any(collectives.gather(self.untested))
        if self.untested and self._cuts_step and world.current().rank == 0:
            again = f" after step {self._steps_done}" * bool(self._steps_done)
            _log.warning(
                f"The loss could not be tested on a cut batch{again}, since {self.untested}. "
                "`regkit verify` compares the run with an uncut one."
            )

    def retest(self, take_steps: Callable[[], None], step: int, is_last: bool) -> str | None:
        """Return a refusal, if a test is due after this step and the loss fails it.

        A term may have no effect at the start, such as free bits, a mean over confident samples, or
        one that a counter turns on.
        """
        total = self._settings.total_steps
        is_extra = step in (total // 64, total // 16, total // 2) and self._retest_budget(step)
        is_due = step and (is_last or step == total // 4 or is_extra)
        if not (is_due and self._is_testable and self._cuts_step):
            return None
        self._steps_done = step
        if not (refusal := self._find_refusal(take_steps)):
            self._give_up_if_untested()
            return None
        return (
            f"{refusal}\nThis shows only with the weights and state after step {step}, so any "
            "step up to there may be affected. Its checkpoint is kept. Start a new run with the "
            f"fix, or go on with `regkit resume {shlex.quote(show_path(self._settings.run.dir))}` "
            "and either that key or, once the loss is fixed, --current-code."
        )

    def _find_refusal(self, take_steps: Callable[[], None]) -> str | None:
        self._attempt(take_steps)
        # What comes before the first trial would fail again.
        may_retry = self._has_begun and not (self._is_cautious or self.refusal)
        if any(collectives.gather(may_retry and self.untested)):
            self._is_cautious = True
            self._attempt(take_steps)
        return next(filter(None, collectives.gather(self.refusal)), None)

    def _attempt(self, take_steps: Callable[[], None]) -> None:
        self._has_begun, self.untested = False, "the job takes no step"
        self._round = _Round([], 0)
        try:
            with unobserved():
                take_steps()
        except UntestableError as error:
            self.untested = str(error)
        except Exception as error:
            if isinstance(error, RestoreError):
                raise
            self._strategy.recover_from_failed_pass()
            if not self._round.is_evaluation:  # which may need more than the task's `step`
                self.untested = f"a trial raised {type(error).__name__}"
            _log.info("A trial of the loss raised:", exc_info=True, extra={"file_only": True})

    def take_task_steps(self, holders: Mapping[str, Any], fetcher: Fetcher, sampler: Any) -> None:
        """Go through `steps` with the `task` among the holders, on their `model`."""
        with closing(self.steps(holders, fetcher, sampler)) as steps:
            for step in steps:
                for batch in step:
                    step.backward(holders["task"].step(holders["model"], batch))
                step.update()


def _cause(whole: Tensor, parts: list[Tensor], allowed: float) -> str:
    if (whole - sum(parts)).norm() <= allowed and sum(bool(each.any()) for each in parts) > 1:
        return "sum"
    # The weights, summing to 1, with which the parts come closest to the whole.
    others, rest = torch.stack(parts, 1) - parts[0][:, None], whole - parts[0]
    if (others @ (others.pinverse(1e-9) @ rest) - rest).norm() > allowed:
        return "together"
    return "weight" if len(whole) >= len(parts) else "unknown"
