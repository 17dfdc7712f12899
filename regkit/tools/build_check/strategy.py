"""The strategy, and the other objects, with which the real loop takes one step on fake tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from regkit.components.profilers.counting import counting_flops
from regkit.engine.holdings import parameters_of
from regkit.engine.means import WeightedMeans, as_output
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy, Weight
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.records import Step
from regkit.registry.errors import UserError
from regkit.runtime.devices import map_tensors
from regkit.tools.build_check.findings import Findings
from regkit.tools.build_check.memory import Allocations, bytes_of
from regkit.tools.build_check.real_values import RealValues, tensors_in
from regkit.weights.sharded_init import ShardedInit


class StepChecked(BaseException):
    """Leaves the job after its step, since what follows would work on trained weights."""


class FakeStrategy(Strategy):
    """Places nothing and reduces nothing. It records each stage, and the memory that it takes."""

    def __init__(self, settings: RunSettings, findings: Findings, values: RealValues) -> None:
        super().__init__(settings)
        self.findings, self.values, self.allocations = findings, values, Allocations()
        self.scaler = None  # it would read the gradients
        findings.prepared = self.modules

    def hold(self, name: str, module: nn.Module) -> None:
        """List the module in the report."""
        if lazy := [n for n, p in module.named_parameters(name) if nn.parameter.is_lazy(p)]:
            raise UserError(f"{lazy[0]} is lazy, which a run refuses. Give the layer its size.")
        if id(module) not in self.findings.names():
            self.findings.modules[name] = module
        # Small ones have values, but not those that loading or training would give them.
        for parameter in module.parameters():
            self.values.forget(parameter)

    def _place_module(self, module: nn.Module) -> None:
        is_model = self.findings.plan.needs_model and not self.modules
        self.hold("model" if is_model else f"(module {len(self.modules)})", module)

    def place_held(self, path: str, module: nn.Module, built_with: ShardedInit) -> None:
        self.hold(path, module)

    def _set_up_optimizers(self) -> None:
        pass

    def place(self, batch: Any) -> Any:
        if torch.is_grad_enabled():
            self.findings.begin("the forward pass")
        return map_tensors(self.values.faked, batch)

    def _backward(self, loss: Any, is_last: bool) -> None:
        self.findings.begin("the backward pass")
        if not loss.requires_grad:
            raise UserError("The loss depends on no trainable parameter. Is it detached?")
        self.findings.shapes.is_listing = False
        # From a tensor, the function modes would be off for the layers that are recomputed.
        torch.autograd.backward([get_gradient_edge(loss)])
        self.findings.shapes.is_listing = True

    def _scale_loss(self, loss: Tensor, weight: Weight) -> Tensor:
        return loss

    def _leaves(self, loss: Tensor) -> list[Tensor]:
        return []

    def _reduce(self, optimizers: Sequence[Any]) -> None:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        self.findings.gradients = max(self.findings.gradients or 0, bytes_of(gradients))
        self.allocations.leave_out(gradients)

    def step(self, optimizer: Any, *closure: Any) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            self.findings.unchecked.append(
                "LBFGS's update and history, as its search follows the loss"
            )
            return
        self.findings.begin("the update")
        self.allocations.is_paused = True
        optimizer.step()
        self.allocations.is_paused = False
        states = [list(getattr(each, "state", {}).values()) for each in self.optimizers]
        self.findings.optimizer_state = bytes_of(tensors_in(states))

    def update_without_a_pass(self) -> None:
        """Update with empty gradients, since their size and the optimizer's state need no pass."""
        for parameter in parameters_of(self.optimizers):
            if parameter.requires_grad:
                parameter.grad = torch.empty_like(parameter)
        self._reduce(self.optimizers)
        for optimizer in self.optimizers:
            self.step(optimizer)


class FakeLoader:
    """One micro-batch, which was loaded before tensors became fake."""

    positions, length, tokenizer, has_data = range(1), None, None, True

    def __init__(self, batch: Any, batch_size: int, layout: BatchLayout) -> None:
        self._batch, self._batch_size, self.layout = batch, batch_size, layout

    def micro_batches(self, step: int) -> list[Any]:
        return [self._batch]

    def indices(self, step: int) -> Sequence[int]:
        return range(self._batch_size)

    def start(self, steps_done: int = 0) -> None:
        pass

    begin = close = start


class FakeEvaluator:
    """Runs the first batch of each dataset and ends the check. As a hook, it measures the step."""

    def __init__(self, strategy: FakeStrategy, batches: Mapping[str, Any]) -> None:
        self._strategy, self._findings, self._batches = strategy, strategy.findings, batches
        self._model = self.task = None

    def start(self, model: Any, task: Any) -> None:
        self._model, self.task = model, task

    def around_step(self, step: Step) -> Iterator[None]:
        findings, allocations = self._findings, self._strategy.allocations
        findings.begin("the forward pass")
        with counting_flops() as counter, allocations:
            yield
        findings.flops, findings.activations = counter.flops, allocations.peak()
        self._evaluate_all(self.task)
        raise StepChecked

    def evaluate(self, split: str) -> None:
        """The loop calls this only for a job that takes no step."""
        with self._strategy.allocations:
            self._evaluate_all(self.task)
        self._findings.gradients, self._findings.optimizer_state = 0, 0
        self._findings.activations = self._strategy.allocations.peak()
        raise StepChecked

    def _evaluate_all(self, task: Any) -> None:
        for module in self._strategy.modules:
            module.eval()
        for name, batch in self._batches.items() if task is not None else ():
            self._findings.begin(f"evaluation on {name}")
            with torch.no_grad(), self._strategy.autocast():
                result = task.step(self._model, self._strategy.place(batch))
                if result is not None or not hasattr(task, "around_pass"):
                    # This refuses what cannot be logged.
                    WeightedMeans().add_output(name, as_output(result), 1, 1)


class FakeCheckpointer(ExitStack):
    """Reads and writes nothing. It names the modules of the job's state in the report."""

    def __init__(self, strategy: FakeStrategy) -> None:
        super().__init__()
        self._strategy, self.guard = strategy, self

    def start(self, hooks: Any) -> None:
        pass

    def before_forward(self) -> None:
        pass

    def restore(self, progress: Any, model: Any, job_state: Mapping[str, Any], task: Any) -> bool:
        findings = self._strategy.findings
        modules = {name: part for name, part in job_state.items() if isinstance(part, nn.Module)}
        for label, module in list(findings.modules.items()):
            if label.startswith("(module") and module in modules.values():
                del findings.modules[label]
        for name, module in modules.items():
            self._strategy.hold(name, module)
        return False

    def is_due(self, step: int) -> bool:
        return False

    def export(self, model: Any, step: int, tokenizer: Any) -> None:
        pass
