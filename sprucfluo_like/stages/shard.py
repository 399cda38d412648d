"""Stages that read their whole upstream in every lane, and keep that lane's part."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterDataPipe

from ..core.context import Context, Run
from ..core.cursor import Cursor, StageCursor, State, call
from ..core.foreign import graph
from ..core.pipe import Pipe
from ..core.stage import Stage, pipe_method
from .map import FlatMap, FlatMapCursor


@pipe_method
def shard_by_rank(pipe: IterDataPipe) -> Pipe:
    """Gives lane `l` of `L` the items `l, l + L, ...` of the unsharded upstream.

    Our sources shard themselves and read less, so this is for other pipes. It never shards twice.
    """
    return ShardByRank(pipe)


@pipe_method
def flat_shard_by_rank(pipe: IterDataPipe, fn: Callable[[Any], Iterable[Any]]) -> Pipe:
    """Like `shard_by_rank().flatmap(fn)`, but the last, short group of items is shared by all lanes."""
    return FlatShard(pipe, fn)


_torch_sharding_filter = IterDataPipe.functions["sharding_filter"]


def _sharding_filter(pipe: IterDataPipe, *args: Any, **kwargs: Any) -> IterDataPipe:
    """Torch's `sharding_filter`; downstream of a sprucfluo_like pipe, `shard_by_rank`."""
    if any(isinstance(node, Pipe) for node in graph(pipe)):
        return ShardByRank(pipe)  # Torch's filter would shard our sources' shares a second time.
    return _torch_sharding_filter(pipe, *args, **kwargs)


IterDataPipe.register_function("sharding_filter", _sharding_filter)


class ShardByRank(Stage):
    stage = "shard_by_rank"
    passes_clock = False

    def __init__(self, source: IterDataPipe, by_rank: bool = True) -> None:
        super().__init__(source)
        self.by_rank = bool(by_rank)

    @property
    def sharding(self) -> set[bool]:
        return {self.by_rank}

    def settings(self, run: Run) -> State:
        return {"shard_by_rank": self.by_rank}

    def length(self, context: Context) -> int | None:
        whole = self.source.length(context.single_lane())
        return None if whole is None else len(range(context.lane, whole, context.lanes))

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return _StrideCursor(self.open_source(context.single_lane(), state), context, state)


class _StrideCursor(StageCursor):
    def __init__(self, source: Cursor, context: Context, state: State | None) -> None:
        super().__init__(source)
        self._lane, self._lanes = context.lane, context.lanes
        self._gap = state["gap"] if state else context.lane

    def __next__(self) -> Any:
        while self._gap:
            next(self._source)
            self._gap -= 1
        item = next(self._source)
        self._gap = self._lanes - 1
        return item

    def state(self) -> State:
        return {"source": self._source.state(), "gap": self._gap, "repeated": self._lane > 0}


class FlatShard(FlatMap):
    stage = "flat_shard_by_rank"
    passes_clock = False

    @property
    def sharding(self) -> set[bool]:
        return {True}

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return _FlatShardCursor(self.open_source(context.single_lane(), state), self, context, state)


class _FlatShardCursor(FlatMapCursor):
    def __init__(self, source: Cursor, pipe: FlatShard, context: Context, state: State | None) -> None:
        super().__init__(source, pipe, context, state)
        self._lane, self._lanes = context.lane, context.lanes

    def _expand(self) -> Iterable[Any]:
        fn, group = self._pipe.fn, list(islice(self._source, self._lanes))
        if not group:
            raise StopIteration
        if len(group) == self._lanes:
            return call(fn, group[self._lane])
        return islice(chain.from_iterable(call(fn, item) for item in group), self._lane, None, self._lanes)

    def state(self) -> State:
        return {**super().state(), "repeated": self._lane > 0}
