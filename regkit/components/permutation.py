"""Shuffles without a table: any position of any epoch can be computed directly."""

import numpy
from numpy.typing import NDArray

Indices = NDArray[numpy.int64]
_ROUNDS = 8


def _mix(words: NDArray[numpy.uint64]) -> NDArray[numpy.uint64]:
    """Apply the SplitMix64 finaliser."""
    words = (words ^ (words >> numpy.uint64(30))) * numpy.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> numpy.uint64(27))) * numpy.uint64(0x94D049BB133111EB)
    return words ^ (words >> numpy.uint64(31))


def noise(count: int, bits: int, seed: int) -> Indices:
    """Return random numbers below 2**bits, which no library version changes."""
    key = _mix(numpy.array([(seed + 1) % 2**64], numpy.uint64))
    words = _mix(key + numpy.arange(count, dtype=numpy.uint64) * numpy.uint64(0x9E3779B97F4A7C15))
    return (words >> numpy.uint64(64 - bits)).astype(numpy.int64)


def shuffled(positions: Indices, size: int, seed: int) -> Indices:
    """Return the values at `positions` in an endless chain of permutations of range(size).

    A Feistel network permutes the next power of four, and results outside the range go through it
    again. It is integer arithmetic only, so no library version changes the order.
    """
    epochs, places = (part.astype(numpy.uint64) for part in numpy.divmod(positions, size))
    keys = _mix(epochs + _mix(numpy.array([(seed + 1) % 2**64], numpy.uint64)))
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    shift, mask = numpy.uint64(half), numpy.uint64((1 << half) - 1)
    waiting = numpy.arange(len(places))
    while len(waiting):
        left, right, key = places[waiting] >> shift, places[waiting] & mask, keys[waiting]
        for _ in range(_ROUNDS):
            key = key + numpy.uint64(0x9E3779B97F4A7C15)
            left, right = right, (left + _mix(right ^ key)) & mask
        places[waiting] = (left << shift) | right
        waiting = waiting[places[waiting] >= size]
    return places.astype(numpy.int64)
