"""Keeps CUDA uninitialised in a process that only checks or launches.

torch starts CUDA in two ways. A tensor, a stream or a query about a device goes through
`torch.cuda._lazy_init`, from C++ too; that is refused. `is_available()`, and `device_count()` where
NVML cannot answer, start the driver through `_cuda_getDeviceCount`; a child is asked instead.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from regkit.registry.errors import UserError
from regkit.runtime.callers import Line, users_line


class CudaRefusedError(UserError):
    def __init__(self, line: Line | None) -> None:
        culprit = f"{line} would initialise CUDA" if line else "CUDA would be initialised"
        super().__init__(
            f"{culprit} in a process that only checks or launches"
            + (f":\n    {line.text}\n" if line and line.text else ". ")
            + "That takes memory on a GPU, breaks CUDA in forked children, and fails on a login "
            "node. Move it into a constructor or a function, which runs once a rank has its device."
        )


@contextmanager
def cuda_forbidden(unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """`unless` is asked only when something is about to initialise CUDA."""
    owner, is_allowed, is_over = os.getpid(), functools.cache(unless), False

    def is_guarded() -> bool:
        # A module that is imported meanwhile may keep a patched function for good.
        return not is_over and os.getpid() == owner and not torch.cuda.is_initialized()

    def refusing(original: Any) -> Any:
        @functools.wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if is_guarded() and not is_allowed():
                raise CudaRefusedError(users_line())
            return original(*args, **kwargs)

        return guarded

    with ExitStack() as stack:
        # torch.cuda.memory and others have imported the function under its name.
        modules = [
            m for name, m in list(sys.modules.items()) if f"{name}.".startswith("torch.cuda.")
        ]
        for module in modules:
            for name in vars(module).keys() & {"_lazy_init", "set_device"}:
                stack.enter_context(mock.patch.object(module, name, refusing(vars(module)[name])))
        if count := getattr(torch._C, "_cuda_getDeviceCount", None):
            counted = functools.cache(lambda visible: _in_a_child(count))

            def count_elsewhere() -> Any:
                return counted(os.environ.get("CUDA_VISIBLE_DEVICES")) if is_guarded() else count()

            stack.enter_context(
                mock.patch.object(torch._C, "_cuda_getDeviceCount", count_elsewhere)
            )
        try:
            yield
        finally:
            is_over = True


def _in_a_child(count: Callable[[], int]) -> int:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, str(count()).encode())
        except Exception as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read().decode()
    os.waitpid(child, 0)
    if not answer.isdecimal():
        raise UserError(
            f"The GPUs cannot be counted: {answer or 'the process that asked the driver died'}. "
            "See whether nvidia-smi works, or hide them with CUDA_VISIBLE_DEVICES=''."
        )
    return int(answer)
