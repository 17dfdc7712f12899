"""Finds the RNGs that are made without a seed, which would make a stream unrepeatable."""

import inspect
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from numpy.random import bit_generator

from regkit.runtime.patching import patched
from regkit.runtime.seeding import derive

_NUMPYS_SOURCE = "randbits"
from_system: set[int] = set()
"""The entropy of each NumPy RNG that had no seed, which looks like a user's long seed."""


def recording_entropy() -> AbstractContextManager[None]:
    """Add to `from_system` the entropy of each NumPy RNG that the block makes without a seed."""
    draw = getattr(bit_generator, _NUMPYS_SOURCE)

    def recorded(bits: int) -> int:
        from_system.add(entropy := int(draw(bits)))
        return entropy

    return patched(bit_generator, _NUMPYS_SOURCE, recorded)


@contextmanager
def seeding_new_generators(*key: int | str) -> Iterator[None]:
    """Derive a seed from the key for each RNG that this thread makes without one in the block."""
    thread, counts = threading.get_ident(), Counter[str]()
    draw, seed = getattr(bit_generator, _NUMPYS_SOURCE), random.Random.seed

    def next_seed() -> int | None:
        frame: Any = inspect.currentframe()
        while frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        if threading.get_ident() != thread or frame.f_globals.get("__name__") == "tempfile":
            return None
        # Each caller counts for itself, since an import makes its RNG only once in a process.
        counts[caller := frame.f_code.co_qualname] += 1
        return derive(*key, caller, counts[caller]) << 32 | derive(*key, caller, -counts[caller])

    def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, next_seed() if a is None else a, version)

    with (
        patched(bit_generator, _NUMPYS_SOURCE, lambda bits: next_seed() or draw(bits)),
        patched(random.Random, "seed", seed_python),
    ):
        yield
