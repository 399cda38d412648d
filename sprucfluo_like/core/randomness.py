"""Randomness as a pure function of a key.

SHAKE-128 stands in for a generator because its output is fixed for ever. NumPy and Python reserve
the right to change theirs, which would change the stream under a saved state.
"""

import hashlib
from typing import Any

import numpy as np


def _random_bytes(key: tuple[Any, ...], size: int) -> bytes:
    return hashlib.shake_128(ascii(key).encode()).digest(size)


def random_below(bound: int, *key: Any) -> int:
    """An integer in `range(bound)`. The key is made of ints, strings and tuples of them."""
    return int.from_bytes(_random_bytes(key, 8), "little") * bound >> 64


def permutation(size: int, *key: Any) -> list[int]:
    return np.frombuffer(_random_bytes(key, 8 * size), "<u8").argsort(kind="stable").tolist()
