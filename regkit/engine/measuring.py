"""Makes a step's row of metrics, with the evaluation and the export that may belong to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any

from regkit.debug.timing import timed
from regkit.engine.evaluation import Evaluator, in_eval_mode
from regkit.engine.hooks import enter_all
from regkit.engine.means import compute_all
from regkit.engine.metrics import Metrics
from regkit.engine.step import JobStep, Workbench
from regkit.runtime.seeding import seed_all
from regkit.weights.export import export
from regkit.weights.modules import pack_weights
from regkit.weights.packing import Packed


class Measurer:
    def __init__(
        self, bench: Workbench, reporter: Metrics, evaluator: Evaluator | None, saves: bool
    ) -> None:
        """`saves`: this rank has a part in writing weights."""
        self.bench, self.reporter, self.evaluator, self.saves = bench, reporter, evaluator, saves
        self.settings, self.hooks, self.progress = bench.settings, bench.hooks, reporter.progress

    def measure(
        self, step: JobStep, evaluates: bool, with_objects: bool
    ) -> tuple[dict[str, Any], Packed | None]:
        """The row, and the evaluated weights if they are the best and need a file of their own."""
        values = compute_all(self.reporter.means.objects) if with_objects else {}
        if not evaluates:
            return self._add_to_row(step, values), None
        trainer, weights = self.settings.trainer, None
        with timed("evaluation"), self._evaluating(step):
            values |= self.evaluator.evaluate("val") if self.evaluator else {}
            # A hook may swap the weights back as it ends, and only then log the metric.
            if self.hooks.around_eval and self.saves and self.progress.may_be_best(values, trainer):
                weights = pack_weights(step.model).copied() if step.model is not None else None
        values = self._add_to_row(step, values)
        if not self.progress.note_evaluation(values, trainer):
            return values, None
        step.save()
        return values, weights

    def test_and_export(self, step: JobStep, tokenizer: Any) -> None:
        progress, evaluator = self.progress, self.evaluator
        step.is_export, is_unevaluated = True, progress.evaluated_at != progress.step
        values: dict[str, float] = {}
        with self._evaluating(step):
            if self.saves and step.model is not None:
                export(step.model, self.settings.run, tokenizer)
            if evaluator and is_unevaluated:
                values |= evaluator.evaluate("val")
            values |= evaluator.evaluate("test") if evaluator else {}
        values = self._add_to_row(step, values)
        if evaluator and is_unevaluated:
            progress.note_evaluation(values, self.settings.trainer)

    def _add_to_row(self, step: JobStep, measured: dict[str, Any]) -> dict[str, Any]:
        values, feed = self.reporter.take_values() | measured, self.bench.feed
        if values and step.number:
            where = dict(self.progress.rates)
            if feed and feed.length:
                where["epoch"] = step.number * self.settings.layout.batch_size / feed.length
            values = where | values
        if values and self.hooks.on_metrics:
            step._seed("metrics")
            for hook in self.hooks.on_metrics:
                hook(step, MappingProxyType(values))
            values |= self.reporter.take_values()
        self.progress.row |= values
        return values

    @contextmanager
    def _evaluating(self, step: JobStep) -> Iterator[None]:
        settings = self.settings
        with in_eval_mode(self.bench.gradients.modules), ExitStack() as stack:
            seed_all(settings.device, settings.seed, "before eval")
            enter_all(stack, self.hooks.around_eval, step)
            yield
            seed_all(settings.device, settings.seed, "after eval")
