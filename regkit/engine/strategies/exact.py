"""What `ddp` becomes under `trainer.exact`: the same bits on any number of processes.

Each micro-batch's gradients are taken out of `.grad` and summed over a fixed tree. That sum is
complete as a pass ends, so from there on the job sees what one process would have.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from regkit.engine.data.fetching import Loaded
from regkit.engine.exact import tree
from regkit.engine.exact.batch_norm import RunningStatistics, momentum_fixed
from regkit.engine.exact.metric_objects import MetricObjects
from regkit.engine.exact.reduction import Reduction
from regkit.engine.exact.writes import WriteGuard
from regkit.engine.holdings import is_metric, modules_held_by
from regkit.engine.schedulers import is_optimizer, is_scheduler
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy, Weight, weighted_totals
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.logged import collecting, of_batch
from regkit.kinds.records import Output
from regkit.kinds.timeline import now
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.optim import failing_at_recompile_limit

_CANNOT = "trainer.exact is not supported when "
_LOOP = "`for batch in step`"
_COLLECTIVE = (
    f"{_CANNOT}a collective is called inside a batch, so its result would depend on the number of "
    "processes. Move it to a hook, or set trainer.exact=false."
)
_OUTSIDE = (
    f"{_CANNOT}a backward pass runs outside {_LOOP}, so it belongs to no micro-batch. "
    "Add its loss to each micro-batch's."
)


class Exact(Strategy):
    takes_token_batches = True

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._objects = MetricObjects(settings.seed_rngs)
        self.metric_objects = self._objects.returned
        self._holders: dict[str, Any] = {}
        self._undo = ExitStack()
        self._totals_key = torch.zeros(2, dtype=torch.float32, device=settings.device)
        """The loss and the weight travel with the gradients, under this key."""
        self._pending_totals: tree.Gradients = {}
        self._pass: tuple[Reduction, RunningStatistics] | None = None
        self._overlaps, self._position = False, 0
        self._passes_in_step, self._is_first_pass = 0, True

    def _compile_options(self, backend: Any) -> dict[str, Any]:
        # Or the kernel for a shape would depend on the shapes that this process has seen before.
        self._undo.enter_context(failing_at_recompile_limit())
        return {"backend": backend, "dynamic": False}

    def watch(self, holders: Mapping[str, Any]) -> None:
        for name, part in holders.items():
            if not (part is None or is_optimizer(part) or is_scheduler(part)):
                self._holders[name] = part

    def start(self, optimizers: list[Any], plain: bool = False) -> None:
        super().start(optimizers)
        self._overlaps = plain  # another job may edit a gradient through `.data` after it has gone
        self._undo.enter_context(momentum_fixed(lambda: self._pass is not None))
        if self.scaler:  # it starts at its first loss, which a rank may never have
            self.scaler.scale(self._totals_key)
        for parameter in () if plain else self._leaves(self._totals_key):
            hook = parameter.register_post_accumulate_grad_hook(self._refuse_if_outside)
            self._undo.enter_context(hook)

    def close(self) -> None:
        self._undo.close()

    def _submodules(self) -> dict[str, nn.Module]:
        """Return all submodules by path. A hook may have made a teacher since the last pass."""
        roots = {
            n: m
            for name, part in self._holders.items()
            for n, m in modules_held_by(name, part).items()
        }
        roots = {
            f"(module {i})": m for i, m in enumerate(self.modules) if m not in roots.values()
        } | roots
        seen: set[nn.Module] = set()
        return {n: m for path, root in roots.items() for n, m in root.named_modules(seen, path)}

    def _find_metric_objects(self) -> None:
        # A hook's own objects are updated outside the batches, and so have to sync as usual.
        holders = {n: part for n, part in self._holders.items() if not n.startswith("hooks.")}
        modules = {n: m for n, m in self._submodules().items() if not n.startswith("hooks.")}
        self._objects.find(holders, modules)

    def begin_step(self) -> None:
        super().begin_step()
        self._passes_in_step = 0

    @contextmanager
    def around_pass(self, layout: BatchLayout) -> Iterator[None]:
        if self._pass:
            raise UserError(f"{_CANNOT}one {_LOOP} begins inside another. Write them in turn.")
        if self._is_first_pass:
            self._find_metric_objects()
        modules = {n: each for n, each in self._submodules().items() if not is_metric(each)}
        for path in (n for n, each in modules.items() if isinstance(each, nn.SyncBatchNorm)):
            raise UserError(f"{_CANNOT}{path} is a SyncBatchNorm. Use a plain BatchNorm.")
        # Comparing values waits for a GPU, as a logged step does anyway.
        by_value = now.step % self.settings.trainer.log_every == 0
        by_value |= self._is_first_pass and self._device_type == "cpu"
        guard = WriteGuard(modules, by_value)
        overlaps = self._overlaps and layout.processes > 1
        reduction = Reduction(layout, self._leaves(self._totals_key) if overlaps else [])
        statistics = RunningStatistics(modules, self.settings.device)
        self._pass, self._is_first_pass = (reduction, statistics), False
        self._passes_in_step += 1
        sums = self._take_gradients()
        try:
            yield
            guard.check()
            if by_value:
                statistics.check_calls_are_counted()
            tree.add_into(sums, self._all_reduce_pass(reduction))
            statistics.apply_in_order(layout)
        except GeneratorExit:  # harmless if the job only wanted a look at a batch
            self._objects.calls.clear()
            raise
        finally:
            self._pass = None
            for parameter, gradient in sums.items():
                parameter.grad = gradient

    @contextmanager
    def around_micro_batch(self, position: int) -> Iterator[None]:
        assert self._pass
        (reduction, statistics), losses_before = self._pass, len(self.pending_losses)
        self._position = position
        try:
            with self._around_batch(now.step, self._passes_in_step, position), self.autocast():
                yield
        finally:
            statistics.end_micro_batch()
        reduction.check_sent()
        leaf = self._take_gradients()
        if losses := self.pending_losses[losses_before:]:
            leaf[self._totals_key] = weighted_totals(losses).to(self.settings.device)
        reduction.own.append(position, 1, leaf)

    @contextmanager
    def _around_batch(self, *order: int) -> Iterator[None]:
        with of_batch(*order), collectives.refused(_COLLECTIVE), self._objects.recording(*order):
            yield

    def _take_gradients(self) -> tree.Gradients:
        taken = {p: p.grad for p in self._parameters if p.grad is not None}
        if any(gradient.is_sparse for gradient in taken.values()):
            raise UserError(f"{_CANNOT}a gradient is sparse. Use sparse=False.")
        self.zero_grad()
        addresses: set[int] = set()
        for parameter, gradient in taken.items():
            # autograd may give two parameters one gradient, which would be added to twice.
            address = gradient.data_ptr() if type(gradient) is torch.Tensor else id(gradient)
            taken[parameter] = gradient.clone() if address in addresses else gradient
            addresses.add(address)
        return taken

    @torch.no_grad()
    def _all_reduce_pass(self, reduction: Reduction) -> tree.Gradients:
        reduction.send_rest()
        keys = [*self._parameters, self._totals_key]
        used = {key for each in reduction.own.subtrees for key in each.gradients}
        # On the host, so that no rank waits for its device to learn what the others have used.
        has_calls, is_stale, *anywhere = collectives.all_reduce_max(
            [bool(self._objects.calls), reduction.is_stale, *(key in used for key in keys)]
        )
        keys = [key for key, is_used in zip(keys, anywhere, strict=True) if is_used]
        sums = reduction.finish(keys, bool(is_stale))
        if (totals := sums.pop(self._totals_key, None)) is not None:
            tree.add_into(self._pending_totals, {self._totals_key: totals})
            self.pending_losses = self.pending_losses or [(totals[0], 0)]  # the others had some
        if has_calls:
            self._objects.replay()
        return sums

    def _refuse_if_outside(self, *_: Any) -> None:
        if self._pass is None:
            raise UserError(_OUTSIDE)

    def backward(self, output: Output, weight: Weight, is_last: bool) -> None:
        self._refuse_if_outside()
        self._objects.record_returned(output.metrics.values())
        super().backward(output, weight, is_last)

    def _backward(self, loss: torch.Tensor | None, is_last: bool) -> None:
        reduction, rank = self._pass and self._pass[0], world.current().rank
        if reduction and self._position == reduction.layout.positions(rank)[-1]:
            with reduction.overlapping(self._position):
                super()._backward(loss, is_last)
        else:
            super()._backward(loss, is_last)

    def _reduce(self, optimizers: Sequence[Any]) -> Weight:
        self._totals = self._pending_totals.pop(self._totals_key)
        return self._unit / self._totals[1].clamp(min=1e-20)

    def eval_batches(self, batches: Iterator[Loaded]) -> Iterator[Loaded]:
        """Yield the batches. With metric objects, replay after each round, so few calls pile up."""
        self._find_metric_objects()
        modules = {n: each for n, each in self._submodules().items() if not is_metric(each)}
        guard = WriteGuard(modules, by_value=True)
        while True:
            with collecting() as while_loading:
                loaded = next(batches, None)
            if loaded is None:
                break
            loaded.logged = while_loading + loaded.logged
            with self._around_batch(*loaded.key):
                yield loaded
            if self._objects:
                self._objects.replay()
        guard.check()
        while self._objects and self._objects.replay(has_batch=False):
            pass
