"""Notices the reads of a tensor that go around the dispatcher, which a dispatch mode misses."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

_SHARE_MEMORY = {"numpy", "__array__", "__dlpack__"}
_READS = {*_SHARE_MEMORY, "tolist", "data_ptr", "__deepcopy__", "__reduce_ex__"}


class DirectReads(TorchFunctionMode):
    def __init__(self, before_read: Callable[[Any, bool], None]) -> None:
        """`before_read` gets the tensor, and whether the reader goes on to share its memory."""
        self.before_read = before_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            self.before_read(args[0], name in _SHARE_MEMORY)
        return func(*args, **(kwargs or {}))
