"""What `torch.cuda` says and does while a stand-in takes the place of a GPU."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

NAME, CAPABILITY, MEMORY = "regkit stand-in GPU", (8, 0), 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name=NAME,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    total_memory=MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=40 * 2**20,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
)


class Idle:
    """A stream, an event or a device context, with no work to order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "Idle":
        return self

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    __exit__ = synchronize = record = wait = wait_stream = wait_event = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or Idle()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Any) -> float:
        return 1.0  # not 0, because it gets divided by


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


WITHOUT_A_GPU = {"is_available": False, "device_count": 0}
"""The questions that start no CUDA, and the answers for libraries that must keep to the CPU."""

ANSWERS: dict[str, Callable[..., Any]] = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_device": _always(0),
    "get_device_name": _always(NAME),
    "get_device_capability": _always(CAPABILITY),
    "get_device_properties": _always(_PROPERTIES),
    "is_bf16_supported": _always(True),
    "is_tf32_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "mem_get_info": _always((MEMORY, MEMORY)),
    "memory_summary": _always(""),
    "stream": _always(nullcontext()),
    **dict.fromkeys(("current_stream", "default_stream", "Stream", "Event", "device"), Idle),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
        _always(0),
    ),
    **dict.fromkeys(
        (
            *("init", "set_device", "set_stream", "synchronize", "empty_cache"),
            *("reset_peak_memory_stats", "set_per_process_memory_fraction"),
        ),
        _always(None),
    ),
}
