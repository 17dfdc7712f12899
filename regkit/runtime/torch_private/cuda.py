"""The calls through which torch initialises CUDA."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from regkit.runtime.patching import patched

Wrap = Callable[[Any], Any]


@contextmanager
def wrapping_initialisers(initialiser: Wrap, device_count: Wrap) -> Iterator[None]:
    """Patch torch's CUDA initialisers. Each argument maps a torch function to its replacement.

    A tensor, a stream or a query about a device goes through `_lazy_init`, from C++ too.
    `is_available()`, and `device_count()` where NVML cannot answer, start the driver through
    `_cuda_getDeviceCount`, which a CPU build lacks.
    """
    # torch.cuda.memory and others have imported the function under its name.
    modules = [m for name, m in list(sys.modules.items()) if f"{name}.".startswith("torch.cuda.")]
    with ExitStack() as stack:
        for module in modules:
            for name in vars(module).keys() & {"_lazy_init", "set_device"}:
                stack.enter_context(patched(module, name, initialiser(vars(module)[name])))
        if count := getattr(torch._C, "_cuda_getDeviceCount", None):
            stack.enter_context(patched(torch._C, "_cuda_getDeviceCount", device_count(count)))
        yield
