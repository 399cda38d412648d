"""The adapter that lets torch's pipes and users' own run inside ours."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterDataPipe

from .context import Context, Run
from .cursor import Cursor, State, skip
from .iterator import ambient_opener, open_whole
from .pipe import Pipe
from .randomness import random_below
from .state import counts, function_name


def as_pipe(pipe: Any) -> Pipe:
    if isinstance(pipe, Pipe):
        return pipe
    if isinstance(pipe, IterDataPipe):
        return Foreign(pipe)
    raise TypeError(f"expected a pipe, not a {type(pipe).__name__}; sf.from_iterable(...) makes one")


def graph(pipe: IterDataPipe) -> list[IterDataPipe]:
    """`pipe` and what it reads from, down to and including the first pipes of ours."""
    found = {id(pipe): pipe}
    queue = [pipe]
    for node in queue:
        for child in _children(node):
            if id(child) not in found:
                found[id(child)] = child
                queue.append(child)
    return queue


def _children(pipe: IterDataPipe) -> list[IterDataPipe]:
    if isinstance(pipe, Pipe):
        return []
    children = []
    for value in vars(pipe).values():
        if isinstance(value, dict):
            value = [*value, *value.values()]
        for member in value if isinstance(value, (list, tuple)) else [value]:
            # Torch's pipes call an ABC for isinstance, which is slow on a long list of data.
            if IterDataPipe in type(member).__mro__:
                children.append(member)
            elif isinstance(member, tuple):
                children.extend(part for part in member if IterDataPipe in type(part).__mro__)
    return children


def _has_method(pipe: IterDataPipe, name: str) -> bool:
    return not isinstance(pipe, Pipe) and inspect.ismethod(getattr(pipe, name, None))


def _sharding(pipe: IterDataPipe, seen: tuple[int, ...] = ()) -> set[bool]:
    if isinstance(pipe, Pipe):
        return pipe.sharding
    children = [child for child in _children(pipe) if id(child) not in seen]
    upstream = {found for child in children for found in _sharding(child, (*seen, id(pipe)))}
    if not _has_method(pipe, "apply_sharding"):
        return upstream or {False}
    if True in upstream:
        raise ValueError(f"{type(pipe).__name__} would shard a sharded pipe again; use .shard_by_rank()")
    return {True}


class Foreign(Pipe):
    """Runs a private copy of a foreign pipe in each lane, and resumes it by replaying a count."""

    stage = "foreign"
    passes_clock = False
    runs_user_code = reads_epoch = True

    def __init__(self, pipe: IterDataPipe) -> None:
        self.pipe = pipe
        self._sharding = _sharding(pipe)
        self._ours = [node for node in graph(pipe) if isinstance(node, Pipe)]

    @property
    def inputs(self) -> Mapping[str, Pipe]:
        return {str(number): pipe for number, pipe in enumerate(self._ours)}

    @property
    def sharding(self) -> set[bool]:
        return self._sharding

    def settings(self, run: Run) -> State:
        def name(node: IterDataPipe) -> str:
            fn = vars(node).get("fn", vars(node).get("filter_fn"))
            return type(node).__name__ + (f"({function_name(fn)})" if callable(fn) else "")

        nodes = [node for node in graph(self.pipe) if not isinstance(node, Pipe)]
        return {"pipes": list(map(name, nodes)), "length": self.length(Context())}

    def length(self, context: Context) -> int | None:
        if self._ours or (True in self._sharding and context.lanes > 1):
            return None
        try:
            return len(self.pipe)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return _ForeignCursor(self, context, state)

    def copy_for(self, context: Context) -> IterDataPipe:
        try:
            pipe = copy.deepcopy(self.pipe)
        except TypeError as error:
            raise TypeError(
                f"{type(self.pipe).__name__} can't be copied ({error}), and each pass needs its own copy. "
                "Open files, locks and generators in its __iter__, not its __init__"
            ) from error
        node: Any
        for number, node in enumerate(graph(pipe)):
            if _has_method(node, "apply_sharding"):
                node.apply_sharding(context.lanes, context.lane)
            # Torch's shuffle would take a new seed in each process. All lanes get the same one,
            # since a sharding filter may follow.
            if _has_method(node, "set_seed"):
                own = getattr(node, "_seed", None)
                if own is None or context.epoch_key:
                    node.set_seed(random_below(2**63, "foreign", own, number, context.epoch_key))
        return pipe

    def __repr__(self) -> str:
        return type(self.pipe).__name__


class _ForeignCursor(Cursor):
    def __init__(self, adapter: Foreign, context: Context, state: State | None) -> None:
        self._adapter, self._pipe, self._context = adapter, adapter.copy_for(context), context
        self._items: Iterator[Any] | None = None
        self._inner: list[Cursor] = []
        self._count = state["items"] if state else 0
        self._counts: Counter[str] = Counter(state["counts"] if state else None)

    def _open(self, pipe: Pipe) -> Iterator[Any]:
        if pipe in self._adapter.inputs.values():
            return self._open_inner(pipe)
        if False in self._adapter.sharding and True in pipe.sharding and self._context.has_peers:
            raise ValueError(
                f"{self._adapter!r} makes {pipe!r} while it runs, so every lane would read all of it. "
                "Make that pipe in __init__, or add .shard_by_rank()"
            )
        return open_whole(pipe)

    def _open_inner(self, pipe: Pipe) -> Iterator[Any]:
        cursor = pipe.open(replace(pipe.narrow(self._context), timed=False))
        self._inner.append(cursor)
        while True:
            token = ambient_opener.set(open_whole)
            try:
                item = next(cursor, cursor)
            finally:
                ambient_opener.reset(token)
            if item is cursor:
                break
            yield item
        self._inner.remove(cursor)
        self._counts.update(counts(cursor.state()))
        cursor.close()

    def __next__(self) -> Any:
        token = ambient_opener.set(self._open)
        try:
            if self._items is None:
                self._counts.clear()  # The replay counts it all again.
                self._items = (item for item in self._pipe)  # Once ended, a generator stays ended.
                skip(self._items, self._count)
            item = next(self._items)
        finally:
            ambient_opener.reset(token)
        self._count += 1
        return item

    def state(self) -> State:
        total = sum((counts(cursor.state()) for cursor in self._inner), self._counts)
        return {"items": self._count, "counts": dict(total)}

    def close(self) -> None:
        self._items = iter(())
        while self._inner:
            self._inner.pop().close()
