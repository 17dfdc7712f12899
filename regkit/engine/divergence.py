"""Finds weights that have become NaN or infinite, so that the run fails before it saves them."""

from collections.abc import Sequence

from torch import Tensor, nn, strided
from torch.nn.parameter import is_lazy

from regkit.debug.non_finite import any_not_finite
from regkit.runtime.torch_private.modules import has_buffers, persistent_buffers
from regkit.weights.shards import local

_Name = tuple[int, str]
"""The number of a module, and a tensor's description."""


class WeightWatch:
    """Looks at this rank's part of the trained weights and of the buffers in a checkpoint.

    An infinity counts only in a weight that was trained and finite at the start, because masks and
    a CRF's transitions are built with them. A tensor that starts with a NaN is a placeholder.
    """

    def __init__(self, modules: Sequence[nn.Module] = (), optimized: Sequence[Tensor] = ()) -> None:
        """Watch `optimized`, the optimizers' parameters, even while a job has frozen them."""
        self._optimized = set(map(id, optimized))
        self._parameters: list[tuple[_Name, Tensor]] = [
            ((number, f"the weight {name}"), parameter)
            for number, module in enumerate(modules)
            for name, parameter in module.named_parameters()
        ]
        named = {id(parameter) for _, parameter in self._parameters}
        others = enumerate(each for each in optimized if id(each) not in named)
        self._parameters += [((-1, f"the optimizer's tensor {n}"), each) for n, each in others]
        self._buffer_owners = [
            (number, f"{name}." if name else "", owner)
            for number, module in enumerate(modules)
            for name, owner in module.named_modules()
            if has_buffers(owner)
        ]
        self._placeholders: set[_Name] = set()
        self._infinite: set[_Name] = set()
        self._must_be_finite: set[_Name] = set()
        while name := self._find():
            self._placeholders.add(name)
        self._must_be_finite = {name for name, _ in self._trained()}

    def first_bad(self) -> str | None:
        """Describe the first non-finite tensor. Without one, this syncs once for each dtype."""
        name = self._find()
        return name[1] if name else None

    def _find(self) -> _Name | None:
        tensors = self._tensors()
        if not any_not_finite(list(tensors.values())):
            return None
        for name, tensor in tensors.items():
            if any_not_finite([tensor]):
                if name in self._must_be_finite or tensor.isnan().any():
                    return name
                self._infinite.add(name)
        return None

    def _trained(self) -> list[tuple[_Name, Tensor]]:
        return [(n, p) for n, p in self._parameters if p.requires_grad or id(p) in self._optimized]

    def _tensors(self) -> dict[_Name, Tensor]:
        found = self._trained()
        found += [
            ((number, f"the buffer {prefix}{name}"), buffer)
            for number, prefix, owner in self._buffer_owners
            for name, buffer in persistent_buffers(owner)
            if buffer.is_floating_point() and buffer.itemsize > 1 and buffer.layout is strided
        ]
        tensors = {
            name: local(getattr(tensor, "ds_tensor", tensor)).detach()
            for name, tensor in found
            if not (name in self._placeholders or tensor.is_meta or is_lazy(tensor))
        }
        # Clamping takes the infinities out, and leaves a NaN in.
        return tensors | {name: tensors[name].clamp(-1, 1) for name in self._infinite & {*tensors}}
