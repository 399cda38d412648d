"""Cursors: positions in one run of a pipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from .context import Context
from .errors import DataError, StateError

State = dict[str, Any]

# How many items in a row an endless source may give to no effect before that counts as a hang.
MAX_REJECTED = 1_000_000


class Cursor(ABC):
    """An iterator that can say where it is.

    `state()` returns JSON-ready data that nobody changes afterwards, so states may share parts. It
    keeps its upstream's state under "source" and its tallies under "counts" (see `state.counts`).
    A cursor that has raised anything but StopIteration is only closed, never used again.
    """

    def __iter__(self) -> "Cursor":
        return self

    @abstractmethod
    def __next__(self) -> Any: ...

    @abstractmethod
    def state(self) -> State: ...

    def close(self) -> None:  # noqa: B027 (a cursor that opens nothing has nothing to close)
        """Releases files and threads. May be called twice."""


class CountingCursor(Cursor):
    """A cursor over an iterator, whose state is a count. With `replay`, it passes over that many first."""

    def __init__(self, items: Iterator[Any], state: State | None, replay: bool) -> None:
        self._items, self._replay = items, replay
        self._done = state["items"] if state else 0

    def __next__(self) -> Any:
        if self._replay:
            skip(self._items, self._done)
            self._replay = False
        item = next(self._items)
        self._done += 1
        return item

    def state(self) -> State:
        return {"items": self._done}

    def close(self) -> None:
        self._items = iter(())


class StageCursor(Cursor):
    """A cursor that pulls from one other."""

    def __init__(self, source: Cursor) -> None:
        self._source = source

    def state(self) -> State:
        return {"source": self._source.state()}

    def close(self) -> None:
        self._source.close()


class BlockCursor(StageCursor):
    """A cursor that turns some upstream items into a block, and hands the block out.

    It saves where the block began and how much of it is used, and rebuilds it on resume.
    """

    def __init__(self, source: Cursor, context: Context, state: State | None) -> None:
        super().__init__(source)
        self._clock = context.clock
        self._items: Iterator[Any] = iter(())
        self._start = state["source"] if state else None
        self._pulled_at = state["clock"] if state else 0
        self._number = state["block"] if state else 0
        self._used = state["used"] if state else 0
        self._rebuilding = self._used > 0

    @abstractmethod
    def _pull_block(self) -> Iterable[Any]:
        """Makes block `self._number`, or raises StopIteration. All pulling happens in this call."""

    def __next__(self) -> Any:
        while True:
            for item in self._items:
                self._used += 1
                return item
            if self._rebuilding:
                self._rebuild()
            else:
                self._number += self._used > 0
                self._start, self._pulled_at = self._source.state(), self._clock.position
                self._used = 0
                self._items = iter(self._pull_block())

    def _rebuild(self) -> None:
        try:
            with self._clock.rewound(self._pulled_at):
                self._items = iter(self._pull_block())
        except StopIteration:
            pass
        skip(self._items, self._used)
        self._rebuilding = False

    def state(self) -> State:
        if not self._used:
            return {"source": self._source.state(), "clock": 0, "block": self._number, "used": 0}
        return {"source": self._start, "clock": self._pulled_at, "block": self._number, "used": self._used}

    def close(self) -> None:
        self._items = iter(())
        super().close()


def skip(items: Iterator[Any], count: int) -> None:
    """Passes over the items that a state says were handed out."""
    found = sum(1 for _ in islice(items, count))
    if found < count:
        raise StateError(
            f"the state is {count} items into a stretch that has only {found} now: "
            "the data has changed, or a function in the recipe doesn't give the same result twice"
        )


def call(fn: Callable[[Any], Any], item: Any) -> Any:
    """Calls a user's function, whose StopIteration would otherwise pass for the end of the data."""
    try:
        return fn(item)
    except StopIteration as error:
        raise RuntimeError(f"{fn!r} raised StopIteration") from error


def starved(stage: str, count: int) -> DataError:
    return DataError(f"{stage} got nothing out of {count:,} items in a row of an endless source")
