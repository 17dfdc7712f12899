"""Seeds the global generators from a key, so that no draw depends on what ran before it."""

import hashlib
import pickle
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from regkit.runtime.devices import module_of

_unpack = struct.Struct("<QIQ").unpack


def _digest(key: tuple[object, ...]) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=20).digest()


def derive(*key: int | str) -> int:
    """Derive a seed from a key. It has 32 bits, which every library takes."""
    return int(_unpack(_digest(key))[1])


def seed_all(device: torch.device | None, *key: int | str) -> None:
    # Three different seeds: all three are Mersenne Twisters, and would draw the same bits.
    for_python, for_numpy, for_torch = _unpack(_digest(key))
    random.seed(for_python)
    numpy.random.seed(for_numpy)
    # torch.manual_seed would cost a hundred times as much.
    torch.default_generator.manual_seed(for_torch)
    if device is not None and device.type != "cpu":
        module_of(device).manual_seed(for_torch)


def global_states(device: torch.device) -> bytes:
    """Return a hash of the global generators, which changes with any draw."""
    tensors = [torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        tensors.append(module_of(device).get_rng_state())
    states = random.getstate(), numpy.random.get_state(), [each.tolist() for each in tensors]
    return hashlib.blake2b(pickle.dumps(states)).digest()


def get_states(device: torch.device | None = None) -> dict[str, Any]:
    """Return the states of the global generators on the CPU and on this device, by name."""
    states = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if device is not None and device.type != "cpu":
        states["device"] = module_of(device).get_rng_state()
    return states


def set_states(states: Mapping[str, Any], device: torch.device | None = None) -> None:
    """Set the generators that `states` names."""
    setters: dict[str, Any] = {
        "python": random.setstate,
        "numpy": numpy.random.set_state,
        "torch": torch.set_rng_state,
    }
    if device is not None and device.type != "cpu":
        setters["device"] = module_of(device).set_rng_state
    for name in states.keys() & setters.keys():
        setters[name](states[name])


@contextmanager
def generators_restored(device: torch.device | None = None) -> Iterator[None]:
    """Leave the caller's generators on the CPU, and on this device, as they were."""
    states = get_states(device)
    try:
        yield
    finally:
        set_states(states, device)
