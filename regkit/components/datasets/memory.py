"""Refuses data that would not fit into memory, before the system has to kill the process."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from regkit import UserError


def _limits() -> list[int]:
    """Return the machine's free bytes, and what is left of `ulimit -v` and of cgroup limits."""
    own = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available]
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(most - own.vms)
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            folder = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
            for each in (folder, *folder.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((each / name).read_text()) - own.rss)
    return limits


def check_fits(size: int, what: object, fix: str) -> None:
    if size > 2**24 and size > (free := max(0, min(_limits()))):
        needed, left = (f"{each / 1e9:,.2f} GB" for each in (size, free))
        raise UserError(f"{what} needs about {needed} of memory, and {left} are free. {fix}")
