"""What a job gets as `loop` in a build check: one step of one micro-batch, and nothing saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from regkit.components.profilers.counting import counting_flops
from regkit.engine.means import WeightedMeans, as_output
from regkit.kinds.records import Output, Step
from regkit.registry.errors import UserError
from regkit.runtime.devices import map_tensors
from regkit.tools.build_check.findings import Findings
from regkit.tools.build_check.memory import Allocations, bytes_of
from regkit.tools.build_check.real_values import RealValues, tensors_in
from regkit.weights.freezing import to_train_mode

Module = TypeVar("Module", bound=nn.Module)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepChecked(BaseException):
    """Leaves the job after its step, since what follows would work on trained weights."""


def _parameters(optimizers: Sequence[Any]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


class FakeLoop:
    def __init__(
        self,
        findings: Findings,
        values: RealValues,
        batches: Mapping[str, Any],
        device: torch.device,
        total_steps: int,
    ) -> None:
        self.device, self.total_steps = device, total_steps
        self.findings, self.values, self.batches = findings, values, batches
        self.optimizers: list[Any] = []
        self.allocations = Allocations()
        self.measuring = ExitStack()
        """Closed by the caller too, as an exception in the job leaves `steps` suspended."""
        self.cast_to = _DTYPES.get(findings.plan.trainer.precision)

    def hold(self, name: str, module: nn.Module) -> None:
        if lazy := [n for n, p in module.named_parameters(name) if nn.parameter.is_lazy(p)]:
            raise UserError(f"{lazy[0]} is lazy, which a run refuses. Give the layer its size.")
        if id(module) not in self.findings.names():
            self.findings.modules[name] = module
        # Small ones have values, but not those that loading or training would give them.
        for parameter in module.parameters():
            self.values.forget(parameter)

    def prepare(self, module: Module) -> Module:
        if not isinstance(module, nn.Module):
            raise UserError(f"loop.prepare takes an nn.Module, not a {type(module).__name__}.")
        if not any(module is each for each in self.findings.prepared):
            self.hold(f"(module {len(self.findings.prepared)})", module)
            self.findings.prepared.append(module)
            to_train_mode(module)
        return module

    def steps(
        self, state: Mapping[str, Any] | None = None, *, task: Any = None, plain: bool = False
    ) -> Iterator["FakeStep"]:
        state, findings = state or {}, self.findings
        for name, part in state.items():
            if isinstance(part, nn.Module):
                self.hold(name, part)
                if name == "model" or any(p.requires_grad for p in part.parameters()):
                    self.prepare(part)
        self.optimizers = [part for part in state.values() if hasattr(part, "param_groups")]
        model = state.get("model", next(iter(findings.prepared), None))
        findings.begin("the forward pass")
        counter = self.measuring.enter_context(counting_flops())
        self.measuring.enter_context(self.allocations)
        yield FakeStep(self, model)
        self.measuring.close()
        findings.flops, findings.activations = counter.flops, self.allocations.peak()
        self._evaluate(model, task)
        raise StepChecked

    def evaluate(self, model: nn.Module, task: Any) -> None:
        findings = self.findings
        with self.allocations:
            self._evaluate(self.prepare(model), task)
        findings.gradients, findings.optimizer_state = 0, 0
        findings.activations = self.allocations.peak()
        raise StepChecked

    def _evaluate(self, model: Any, task: Any) -> None:
        for module in self.findings.prepared:
            module.eval()
        for name in self.batches if task is not None else ():
            if name != "train":
                self.findings.begin(f"evaluation on {name}")
                with torch.no_grad(), self.autocast():
                    WeightedMeans().add_output(
                        name, as_output(task.step(model, self.batch(name))), 1
                    )

    def batch(self, name: str) -> Any:
        return map_tensors(self.values.faked, self.batches.get(name))

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        enabled = enabled and self.cast_to is not None
        return torch.autocast("cpu", self.cast_to, enabled, cache_enabled=False)

    def update(self, optimizers: Sequence[Any]) -> None:
        findings = self.findings
        every: list[Tensor] = [p for module in findings.prepared for p in module.parameters()]
        every += _parameters(self.optimizers)
        gradients = [p.grad for p in every if p.grad is not None]
        findings.gradients = max(findings.gradients or 0, bytes_of(gradients))
        self.allocations.leave_out(gradients)
        if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            findings.unchecked.append("LBFGS's update and history, as its search follows the loss")
        else:
            findings.begin("the update")
            self.allocations.is_paused = True
            for optimizer in optimizers:
                optimizer.step()
            self.allocations.is_paused = False
            states = [list(getattr(each, "state", {}).values()) for each in self.optimizers]
            findings.optimizer_state = bytes_of(tensors_in(states))
        for parameter in every:
            parameter.grad = None

    def update_without_a_pass(self) -> None:
        """The size of the gradients and of the optimizer's state needs none."""
        for parameter in _parameters(self.optimizers):
            if parameter.requires_grad:
                parameter.grad = torch.empty_like(parameter)
        self.update(self.optimizers)


class FakeStep(Step):
    def __init__(self, loop: FakeLoop, model: Any) -> None:
        super().__init__(1, model, next(iter(loop.optimizers), None))
        self._loop = loop
        self._loss: Tensor | None = None
        self._weight: Tensor | None = None

    @property
    def indices(self) -> Sequence[int]:
        return range(self._loop.findings.layout.batch_size)

    @property
    def loss(self) -> Tensor | None:
        return self._loss

    @property
    def weight(self) -> Tensor | None:
        return self._weight

    @property
    def modules(self) -> Sequence[Any]:
        return self._loop.findings.prepared

    @property
    def gradients(self) -> Sequence[Tensor]:
        return [p.grad for p in _parameters(self._loop.optimizers) if p.grad is not None]

    def __iter__(self) -> Iterator[Any]:
        self._loop.findings.begin("the forward pass")
        with ExitStack() as casting:
            self._loop.measuring.callback(casting.close)
            casting.enter_context(self._loop.autocast())
            yield self._loop.batch("train")

    def backward(self, result: Output | Tensor, name: str | None = None) -> None:
        output, findings = as_output(result), self._loop.findings
        WeightedMeans().add_output("train", output, 1)  # which refuses what cannot be logged
        findings.begin("the backward pass")
        if not output.loss.requires_grad:
            raise UserError("The loss depends on no trainable parameter. Is it detached?")
        findings.shapes.is_listing = False
        with self._loop.autocast(False):
            # From a tensor, the function modes would be off for the layers that are recomputed.
            torch.autograd.backward([get_gradient_edge(output.loss)])
        findings.shapes.is_listing = True
        self._loss = output.loss.detach()
        size = findings.layout.micro_batch_size
        self._weight = torch.as_tensor(size if output.weight is None else output.weight)

    def update(self, *optimizers: Any, closure: Callable[[], None] | None = None) -> None:
        if not optimizers or any(each not in self._loop.optimizers for each in optimizers):
            raise UserError("step.update() takes optimizers that are in loop.steps(state={...}).")
        self._loop.update(optimizers)
