"""Process groups, pickled storages, and torchelastic's rendezvous."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from torch.distributed import distributed_c10d

from regkit.runtime.patching import patched

STORAGE_UNPICKLER = ("torch.storage", "_load_from_bytes")
"""The module and function that a pickled tensor names to rebuild its storage."""


def abort_process_group() -> None:
    distributed_c10d._abort_process_group()


def default_timeout(timeout: timedelta) -> AbstractContextManager[None]:
    """For the groups that are made inside."""
    return patched(distributed_c10d, "default_pg_timeout", timeout)


def count_nodes(rendezvous_handler: Any) -> int:
    return len(rendezvous_handler._state_holder.state.participants)


def stop_heartbeats(rendezvous_handler: Any) -> None:
    rendezvous_handler._stop_heartbeats()
