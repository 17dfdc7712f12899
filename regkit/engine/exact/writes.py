"""Refuses a forward pass that changes its model, since each rank would change its own copy."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from regkit.debug.hashing import checksums
from regkit.engine.exact.batch_norm import STATISTICS, has_running_statistics
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.modules import has_buffers, parameter_table, persistent_buffers


class WriteGuard:
    """Finds writes in one pass by the tensors' version counters, which needs no device.

    A write through `.data` leaves those as they were. With `by_value`, it therefore also compares
    checksums.
    """

    def __init__(self, modules: Mapping[str, nn.Module], by_value: bool) -> None:
        self._modules = modules
        self._tensors = [
            (path, name, buffer, version_of(buffer))
            for path, module in modules.items()
            if has_buffers(module)
            for name, buffer in module.named_buffers(recurse=False)
            if not (name in STATISTICS and has_running_statistics(module))
            if not buffer.is_inference()
        ]
        self._tensors += [
            (path, name, parameter, version_of(parameter))
            for path, module in modules.items()
            for name, parameter in parameter_table(module).items()
            if parameter is not None and not (is_lazy(parameter) or parameter.is_inference())
        ]
        self._checksums: list[tuple[str, str, torch.Size, Tensor]] = []
        if by_value:
            tensors = [each[:3] for each in self._tensors]
            dense = (each for each in tensors if each[2].layout is torch.strided)
            self._checksums = [(path, n, t.shape, checksums(t)) for path, n, t in dense]

    def check(self) -> None:
        for path, name, tensor, version in self._tensors:
            module = self._modules[path]
            # A buffer that is not persistent may be a cache, which is replaced as it grows.
            is_replaced = getattr(module, name) is not tensor
            if version_of(tensor) != version or (
                is_replaced and name in dict(persistent_buffers(module))
            ):
                raise _refusal(path, name)
        for path, name, shape, checksum in self._checksums:
            now = getattr(self._modules[path], name)
            if getattr(now, "shape", None) == shape and (checksums(now) != checksum).any():
                raise _refusal(path, name)


def _refusal(path: str, name: str) -> UserError:
    return UserError(
        f"trainer.exact is not supported when a micro-batch changes {path}.{name}, and each rank "
        "would change its own copy. Change it once a step, in a hook, or set trainer.exact=false."
    )
