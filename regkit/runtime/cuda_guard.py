"""Keeps CUDA uninitialised in a process that only checks or launches.

Whatever needs a CUDA context is refused. The devices are counted in a child process instead.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from regkit.registry.errors import UserError
from regkit.runtime.callers import Line, users_line
from regkit.runtime.torch_private.cuda import wrapping_initialisers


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
    """Raise if the block initialises CUDA. `unless` is called only when that is about to happen."""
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

    def counting_in_a_child(count: Callable[[], int]) -> Callable[[], int]:
        counted = functools.cache(lambda visible: _in_a_child(count))
        return lambda: counted(os.environ.get("CUDA_VISIBLE_DEVICES")) if is_guarded() else count()

    with wrapping_initialisers(refusing, counting_in_a_child):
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
