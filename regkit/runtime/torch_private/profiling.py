"""The profiler's options and CUDA's memory snapshots. torch documents them under these names."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def verbose_profiler_config() -> Any:
    """Return the profiler option without which torch keeps stacks out of its events."""
    return torch.profiler._ExperimentalConfig(verbose=True)


@contextmanager
def recording_allocations(most: int) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=most)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def memory_snapshot() -> dict[str, bytes]:
    """Return the CUDA allocator's state and history as a pickle and as a page, by suffix."""
    from torch.cuda._memory_viz import trace_plot

    state = torch.cuda.memory._snapshot()
    return {"pickle": pickle.dumps(state), "html": trace_plot(state).encode()}
