"""The order in which a mix draws from its sources, while its weights stay the same."""

import math
from fractions import Fraction
from typing import Any

from ..core.cursor import State
from ..core.randomness import permutation, random_below

BLOCK = 20  # Draws in a block, give or take rounding. Part of the stream, so it never changes.


class SampleDraws:
    """Shuffled blocks that hold the sources in proportion.

    After any whole number of blocks, each source is within one sample of its share. Each rounds at
    a random phase, so that rare sources are neither starved nor drawn by all lanes at once.
    """

    def __init__(self, weights: dict[str, float], key: tuple[Any, ...], state: State | None) -> None:
        exact = {name: Fraction(repr(weight)) for name, weight in sorted(weights.items())}
        scale = math.lcm(*(weight.denominator for weight in exact.values()))
        self._total = int(sum(exact.values()) * scale)
        self._rates = [
            (name, int(weight * scale) * BLOCK, random_below(self._total, *key, name)) for name, weight in exact.items()
        ]
        self._key = key
        self._block: int = state["block"] if state else 0
        self._used: int = state["used"] if state else 0
        self._names = self._shuffled_block()

    def _shuffled_block(self) -> list[str]:
        names = []
        for name, rate, phase in self._rates:
            before = self._block * rate + phase
            names += [name] * ((before + rate) // self._total - before // self._total)
        return [names[index] for index in permutation(len(names), *self._key, self._block)]

    def choose(self) -> str:
        while self._used == len(self._names):
            self._block, self._used = self._block + 1, 0
            self._names = self._shuffled_block()
        return self._names[self._used]

    def record(self, name: str, tokens: int) -> None:
        self._used += 1

    def state(self) -> State:
        return {"block": self._block, "used": self._used}


class TokenDraws:
    """Draws from the source that is furthest behind its share of tokens.

    Each is due at a random point within its next sample, for the reasons that blocks have phases.
    """

    def __init__(self, weights: dict[str, float], key: tuple[Any, ...], state: State | None) -> None:
        self._weights, self._key = dict(sorted(weights.items())), key
        self._tokens = dict(state["tokens"]) if state else dict.fromkeys(weights, 0)
        self._draws = state["draws"] if state else 0
        self._phases = {name: self._phase(name) for name in weights}

    def _phase(self, name: str) -> float:
        return random_below(2**32, *self._key, name, self._tokens[name]) / 2**32

    def choose(self) -> str:
        tokens, phases, weights = self._tokens, self._phases, self._weights
        typical = sum(tokens.values()) / self._draws if self._draws else 1
        return min(weights, key=lambda name: (tokens[name] + phases[name] * typical) / weights[name])

    def record(self, name: str, tokens: int) -> None:
        self._tokens[name] += max(tokens, 1)  # Empty samples must not hold the turn for ever.
        self._phases[name] = self._phase(name)
        self._draws += 1

    def state(self) -> State:
        return {"tokens": dict(self._tokens), "draws": self._draws}
