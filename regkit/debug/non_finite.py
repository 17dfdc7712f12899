"""Watches a forward and a backward pass for the first value that is not finite."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regkit.runtime.devices import map_tensors
from regkit.runtime.torch_private.optim import flag_non_finite

_TASK = "the task's own code"


@dataclass
class Finding:
    what: str
    rows: list[int] | None = None
    """The affected samples of the micro-batch, if they can be identified."""


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()


def any_not_finite(tensors: Sequence[Tensor]) -> bool:
    """Return whether any value is NaN or infinite, with one sync for each device and dtype."""
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        plain = tensor if type(tensor) is Tensor and not tensor.is_sparse else _local(tensor)
        groups.setdefault((plain.dtype, plain.device), []).append(plain)
    flags = []
    for (dtype, device), group in groups.items():
        if dtype is torch.float32 and device.type in ("cpu", "cuda"):
            flags.append(torch.zeros((), dtype=dtype, device=device))
            flag_non_finite(group, flags[-1], _one(device))
        else:
            flags.append(~torch.stack([each.isfinite().all() for each in group]).all())
    return any(map(bool, flags))


def _local(tensor: Any) -> Tensor:
    return _values(tensor.to_local() if hasattr(tensor, "to_local") else tensor)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


class Probe:
    """Records in `findings` each micro-batch's first non-finite value, by position in the step."""

    def __init__(self, modules: Sequence[nn.Module], processes: int) -> None:
        self.modules, self.processes, self.size = modules, processes, 0
        self.findings: dict[int, Finding] = {}
        self.on_finding: Callable[[Finding], None] = lambda finding: None
        self.on_report: Callable[[str], None] = lambda report: None
        self._position, self._inside = 0, [_TASK]
        self._labelled: set[Any] = set()
        self._suspect: Finding | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # or hooks would not run
            for root in self.modules:
                prefix = type(root).__name__ + "." if len(self.modules) > 1 else ""
                for name, module in root.named_modules():
                    label = f"{prefix}{name}" if name else "the model"
                    label += f" ({type(module).__name__})"
                    stack.enter_context(
                        module.register_forward_pre_hook(functools.partial(self._enter, label))
                    )
                    stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def begin(self, position: int, batch: Any, size: int) -> None:
        self._position, self._inside, self._labelled = position, [_TASK], set()
        self._suspect, self.size = None, size
        self._check("the batch itself", batch)

    def see_loss(self, loss: Tensor) -> None:
        self._label(loss)
        if not loss.isfinite().all():
            self._record(
                self._suspect or Finding(f"the loss, which {_TASK} made from finite outputs")
            )

    def _enter(self, label: str, module: nn.Module, inputs: Any) -> None:
        self._label(inputs)
        if len(self._inside) > 1:
            self._check(f"the input that {self._inside[-1]} computed for {label}", inputs)
        self._inside.append(label)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._label(output)
        label = self._inside.pop() if len(self._inside) > 1 else _TASK
        for name, parameter in module.named_parameters(recurse=False):
            self._check(f"the parameter {name} of {label}", parameter, has_rows=False)
        self._check(f"the output of {label}", output)

    def _check(self, what: str, value: Any, has_rows: bool = True) -> None:
        for tensor in map(_local, tensors_in(value)):
            # -inf is how masks are written, so it is only a suspect until the loss is known.
            is_mask = not (
                tensor.isnan() | (tensor.real if tensor.is_complex() else tensor).eq(torch.inf)
            ).any()
            if not (bad := ~tensor.isfinite()).any():
                continue
            rows = None
            if has_rows and bad.ndim and len(bad) == self.size:
                rows = bad.reshape(self.size, -1).any(1).nonzero().flatten().tolist()
            if is_mask:
                self._suspect = self._suspect or Finding(f"{what} (-inf)", rows)
            else:
                self._record(Finding(what, rows))

    def _label(self, value: Any) -> None:
        """Hook the autograd nodes that are new in the graph, under the current module's name."""
        waiting = [tensor.grad_fn for tensor in tensors_in(value)]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._labelled:
                self._labelled.add(node)
                if node.next_functions:
                    what = f"the gradient of {self._inside[-1]}, in {node.name()}"
                    node.register_hook(functools.partial(self._check_gradients, what))
                waiting += [earlier for earlier, _ in node.next_functions]

    def _check_gradients(self, what: str, gradients: Any, _: Any) -> None:
        self._check(what, gradients)
        if any(not _local(each).isfinite().all() for each in tensors_in(gradients)):
            self._record(Finding(what))

    def _record(self, finding: Finding) -> None:
        if self._position not in self.findings:
            self.findings[self._position] = finding
            self.on_finding(finding)
