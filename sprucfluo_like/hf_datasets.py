"""Hugging Face datasets as sources."""

import importlib.util
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from .core.context import Context, Run
from .core.cursor import CountingCursor, Cursor, State, skip
from .core.errors import DataError, StateError
from .core.pipe import Pipe
from .formats.base import ReadOptions
from .formats.fields import extractor
from .formats.layout import Layout, Piece
from .sources import file_source
from .stages.iterable import sampled_digest
from .storage.decompress import BadData

_ROWS = 256
# Steps that treat each example alike, so that reading shard by shard gives the same examples.
_SHARDWISE = ("", "Arrow", "RebatchedArrow", "Mapped", "Filtered", "Formatted")


def load_hf(
    dataset: Any,
    name: str | None = None,
    *,
    split: str | None = None,
    text_key: str | None = None,
    shard_by_rank: bool = True,
    **load_kwargs: Any,
) -> Pipe:
    """Yields the rows of a `Dataset`, an `IterableDataset` or a named dataset, or each one's `text_key`.

    `name`, `split` ("train" by default) and `load_kwargs` are those of `datasets.load_dataset`.
    A named dataset in Parquet, Arrow or JSON is read straight from its files.
    """
    if importlib.util.find_spec("datasets") is None:
        raise ImportError("load_hf needs datasets: pip install 'sprucfluo_like[hf]'")
    if isinstance(dataset, str):
        return _Named(dataset, name, split or "train", text_key, shard_by_rank, load_kwargs)
    import datasets

    if isinstance(dataset, dict):
        if split not in dataset:
            raise ValueError(f"choose a split= among {list(dataset)}")
        dataset = dataset[split]
    elif name is not None or split is not None or load_kwargs:
        raise ValueError("name, split and the arguments of load_dataset go with a dataset's name")
    if not isinstance(dataset, (datasets.Dataset, datasets.IterableDataset)):
        raise TypeError(f"load_hf takes a Dataset, an IterableDataset or a name, not a {type(dataset).__name__}")
    return (_Table if isinstance(dataset, datasets.Dataset) else _Stream)(dataset, text_key, shard_by_rank)


class _Source(Pipe):
    stage = "load_hf"
    runs_user_code = True  # Its transforms can't be seen into.

    def __init__(self, dataset: Any, text_key: str | None, shard_by_rank: bool) -> None:
        self.dataset, self.text_key, self.by_rank = dataset, text_key, bool(shard_by_rank)

    @property
    def sharding(self) -> set[bool]:
        return {self.by_rank}

    def settings(self, run: Run) -> State:
        return {"text_key": self.text_key, "shard_by_rank": self.by_rank}

    def finisher(self, place: str) -> Callable[[int, Any], Any]:
        extract = extractor(ReadOptions(text_key=self.text_key))

        def finish(number: int, row: Any) -> Any:
            try:
                return extract(row)
            except BadData as error:
                raise DataError(f"the dataset's {place} {number}: {error}") from None

        return finish


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(batch, dict):
        raise DataError(f"the dataset's format gives a {type(batch).__name__}; use .with_format(None)")
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


class _Table(_Source):
    """Lanes get ranges of rows."""

    def settings(self, run: Run) -> State:
        return {**super().settings(run), "rows": len(self.dataset), "contents": sampled_digest(self.dataset)}

    def _share(self, context: Context) -> range:
        return range(*(len(self.dataset) * lane // context.lanes for lane in (context.lane, context.lane + 1)))

    def length(self, context: Context) -> int:
        return len(self._share(context))

    def open(self, context: Context, state: State | None = None) -> Cursor:
        rest = self._share(context)[state["items"] if state else 0 :]
        rows = (row for at in rest[::_ROWS] for row in _rows(self.dataset[at : min(at + _ROWS, rest.stop)]))
        return CountingCursor(map(self.finisher("row"), rest, rows), state, replay=False)


class _Stream(_Source):
    """Lanes share its shards as they would files. A resume reads the open shard up to its position."""

    @property
    def shards(self) -> int:
        """One, if it shuffles, skips, takes, batches or interleaves: sharding would change what those do."""
        step: Any = getattr(self.dataset, "_ex_iterable", None)
        names = [f"{kind}ExamplesIterable" for kind in _SHARDWISE] + ["SelectColumnsIterable"]
        while type(step).__name__ in names and not any(getattr(step, x, False) for x in ("with_indices", "batched")):
            if not hasattr(step, "ex_iterable"):
                return self.dataset.num_shards
            step = step.ex_iterable
        return 1

    def settings(self, run: Run) -> State:
        return {**super().settings(run), "shards": self.shards, "dataset": self.dataset.info.dataset_name}

    def read(self, piece: Piece) -> Iterator[Any]:
        dataset = self.dataset.shard(self.shards, piece.file) if self.shards > 1 else self.dataset
        finish, own = self.finisher(f"shard {piece.file}, row"), piece.record_numbers()
        wanted = next(own)
        # Unlike iterating, `iter` doesn't split the shards among a DataLoader's workers again.
        for number, row in enumerate(row for batch in dataset.iter(1) for row in _rows(batch)):
            if number == wanted:
                yield finish(number, row)
                wanted = next(own)

    def open(self, context: Context, state: State | None = None) -> Cursor:
        if getattr(self.dataset, "_distributed", None):
            raise ValueError("the dataset is already split by node, and would be split again; pass the whole one")
        return _StreamCursor(
            self, Layout([1] * self.shards, range(self.shards)).share(context.lane, context.lanes), state
        )


class _StreamCursor(Cursor):
    def __init__(self, pipe: _Stream, pieces: list[Piece], state: State | None) -> None:
        self._piece: int = state["piece"] if state else 0
        self._done: int = state["items"] if state else 0
        self._first: str | None = state["first"] if state else None  # A digest of the piece's first item.
        self._items = self._read(pipe, pieces)

    def _read(self, pipe: _Stream, pieces: list[Piece]) -> Iterator[Any]:
        for piece in islice(pieces, self._piece, None):
            items = pipe.read(piece)
            first = list(islice(items, 1))
            if self._done and sampled_digest(first) != self._first:
                raise StateError("the dataset begins with another row than when the state was saved")
            self._first, items = sampled_digest(first), chain(first, items)
            skip(items, self._done)
            for item in items:
                self._done += 1
                yield item
            self._piece, self._done = self._piece + 1, 0

    def __next__(self) -> Any:
        return next(self._items)

    def state(self) -> State:
        return {"piece": self._piece, "items": self._done, "first": self._first}

    def close(self) -> None:
        self._items.close()  # type: ignore[attr-defined]


class _Named(_Source):
    """Finds out what the name stands for when a run begins."""

    def __init__(
        self, path: str, name: str | None, split: str, text_key: str | None, by_rank: bool, kwargs: dict[str, Any]
    ) -> None:
        super().__init__(path, text_key, by_rank)
        self.name, self.split, self.kwargs = name, split, kwargs

    def _resolve(self) -> Pipe:
        import datasets

        try:
            builder = datasets.load_dataset_builder(self.dataset, self.name, **self.kwargs)
        except (FileNotFoundError, ValueError) as error:
            raise DataError(f"dataset {self.dataset!r}: {error}") from error
        files = builder.config.data_files or {}
        if files and self.split not in files:
            raise DataError(f"dataset {self.dataset!r} has no split {self.split!r}, only {list(map(str, files))}")
        reshaped = any(getattr(builder.config, option, None) for option in ("field", "filters", "columns"))
        if builder.name in ("parquet", "arrow", "json") and files and not reshaped and "features" not in self.kwargs:
            paths = list(files[self.split])
            options = {"token": self.kwargs["token"]} if "token" in self.kwargs and paths[0].startswith("hf://") else {}
            options.update(self.kwargs.get("storage_options") or {})
            return file_source(
                paths, self.by_rank, text_key=self.text_key, extra_fsspec_args=options, expand_globs=False
            )
        return _Stream(builder.as_streaming_dataset(self.split), self.text_key, self.by_rank)

    def settings(self, run: Run) -> State:
        return {"split": self.split, "source": run.shared((self, "pipe"), self._resolve).recipe(run)}

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return context.run.shared((self, "pipe"), self._resolve).open(context, state)
