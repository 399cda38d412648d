"""Statistics from a sample that is spread across a pipe's files."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ..core.context import Context, Run
from ..core.cursor import Cursor, State
from ..core.errors import check_int
from ..core.iterator import ambient_opener, open_whole
from ..core.pipe import Pipe
from ..core.samples import IGNORED, SOURCE, token_count
from ..core.stage import pipe_method
from ..formats.source import FilesCursor, FileSource
from ..stages.mix import Mix
from ..training.counters import report
from .probes import Node, Watcher, new_run, pipe_of, probed
from .view import Bar, Report, Section, counted

_PLACES, _TURN = 16, 20  # A turn is as long as a mix's block, which holds its proportions.


@dataclass(repr=False)
class Description(Report):
    items: int
    complete: bool  # Whether those are all that there are.
    files_seen: int
    files: int
    unit: str  # Of the lengths: "tokens" or "characters".
    lengths: dict[str, float]
    histogram: list[tuple[int, int, int]]  # From, to, and how many.
    sources: dict[str, dict[str, Any]]
    padding: float | None  # The part of full-length rows that would be padding.
    masked: float | None  # The part of the tokens that are not labels.
    fields: dict[str, int]
    left_out: dict[str, int]

    def _parts(self) -> tuple[str, list[Section]]:
        summary = f"{'All' if self.complete else 'A sample of'} {counted(self.items, 'item')}"
        summary += f", from {self.files_seen:,} of {counted(self.files, 'file')}." if self.files else "."
        summary += "" if self.padding is None else f" Padding: {self.padding:.1%}. Masked labels: {self.masked:.1%}."
        most = max((count for *_, count in self.histogram), default=1)
        spread = ", ".join(f"{name} {value:,.0f}" for name, value in self.lengths.items())
        bins = [
            (f"{low:,}" + f" to {high:,}" * (high > low), f"{n:,}", Bar(n / most)) for low, high, n in self.histogram
        ]
        samples, tokens = (sum(row[key] for row in self.sources.values()) or 1 for key in ("samples", "tokens"))
        sources = [
            (
                name,
                f"{row['weight']:.1%}",
                f"{row['samples'] / samples:.1%}",
                f"{row['tokens'] / tokens:.1%}",
                Bar(row["tokens"] / tokens or row["samples"] / samples),
            )
            for name, row in self.sources.items()
        ]
        return summary, [
            (f"Lengths: {spread}" if len(bins) > 1 else "Lengths", (self.unit, "items", ""), bins),
            ("Sources", ("source", "weight", "samples", "tokens", ""), sources),
            ("Fields", ("field", "items"), [(name, f"{count:,}") for name, count in self.fields.items()]),
            ("Left out of what was read", ("reason", "count"), [(key, f"{n:,}") for key, n in self.left_out.items()]),
        ]


class _Tally:
    """The open cursors, whose own counts are up to date where a state's lag behind its buffers."""

    def __init__(self) -> None:
        self.open: dict[Cursor, str] = {}
        self.files: set[str] = set()

    def __call__(self, node: Node, cursor: Cursor, context: Context, state: State | None) -> Cursor:
        self.open[cursor] = node.path
        return _Noting(cursor, self)

    def counts(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for cursor, path in self.open.items():
            total.update({path + key: count for key, count in cursor.state().get("counts", {}).items()})
        return total


class _Noting(Watcher):
    def __init__(self, cursor: Cursor, tally: _Tally) -> None:
        super().__init__(cursor)
        self._tally = tally

    def __next__(self) -> Any:
        item = next(self.cursor)
        if isinstance(self.cursor, FilesCursor):
            self._tally.files.add(self.cursor.last_reader.location)
        return item

    def close(self) -> None:
        self._tally.open.pop(self.cursor, None)  # A cycle has taken over its counts.
        super().close()


def _shares(pipe: Pipe, path: str = "", share: float = 1) -> dict[str, float]:
    """Each innermost source's part of the whole, by weight."""
    if not isinstance(pipe, Mix):
        return _shares(pipe.inputs[""], path, share) if "" in pipe.inputs else {path[:-1]: share} if path else {}
    weights = pipe.weights_in_step(1)
    parts = (
        _shares(pipe.sources[name], f"{path}{name}/", share * w / sum(weights.values())) for name, w in weights.items()
    )
    return {name: value for part in parts for name, value in part.items()}


def _histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    if not len(lengths):
        return []
    low, high = int(lengths.min()), int(lengths.max()) + 1
    spacing = np.geomspace(max(low, 1), high, 11) if high > 20 * max(low, 1) else np.linspace(low, high, 11)
    edges = np.unique(np.r_[low, np.round(spacing[1:-1]), high].astype(np.int64))
    return list(
        zip(edges[:-1].tolist(), (edges[1:] - 1).tolist(), np.histogram(lengths, edges)[0].tolist(), strict=True)
    )


def _characters(item: Any) -> int | None:
    if isinstance(item, Mapping):
        return _characters(item["text"]) if "text" in item else sum(len(v) for v in item.values() if isinstance(v, str))
    return len(item) if isinstance(item, (str, bytes)) else None


def _places(pipe: Pipe, run: Run) -> tuple[int, int]:
    """How many lanes to sample, and the number of files. Lanes cut rows differently, so small data gets one."""
    files = [entry for stage in pipe.upstream() if isinstance(stage, FileSource) for entry in stage.files(run)]
    is_small = len(files) < 2 and sum(entry.size or 0 for entry in files) < 2**22
    rereads = any(not stage.passes_clock for stage in pipe.upstream())
    enough = max(len(files), sum(entry.size or 0 for entry in files) >> 22)
    return 1 if is_small or rereads else min(enough, _PLACES), len({entry.location for entry in files})


def _lane(pipe: Pipe, context: Context, stack: ExitStack) -> Iterator[Any]:
    """Stays open at its end, for its counts to be read."""
    context.clock.position = context.lane
    for item in stack.enter_context(closing(pipe.open(context))):
        context.clock.position += context.lanes
        yield item


@pipe_method
def describe(data: Any, samples: int = 2000, seconds: float = 5) -> Description:
    """Takes up to `samples` items, from up to 16 places spread across the files, for about `seconds` at most."""
    pipe, tally, deadline = pipe_of(data), _Tally(), time.monotonic() + seconds
    run, watched = new_run(pipe), probed(pipe, tally)
    lengths, fields, masked, seen = [], Counter[str](), 0, 0
    drawn: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    tokenized = False
    with ExitStack() as stack:
        stack.callback(run.close)
        lanes, files = _places(pipe, run)
        stack.callback(ambient_opener.reset, ambient_opener.set(open_whole))
        run.lanes_here = lanes
        streams = [_lane(watched, Context(lane, lanes, run=run), stack) for lane in range(lanes)]
        while streams and seen < check_int("samples", samples, 1) and (not seen or time.monotonic() < deadline):
            wanted = min(_TURN, samples - seen)
            taken = 0
            for taken, item in enumerate(islice(streams[0], wanted), 1):
                tokens = token_count(item)
                tokenized |= tokens is not None
                length = _characters(item) if tokens is None else int(np.sum(item.get("attention_mask", tokens)))
                lengths += [] if length is None else [length]
                if isinstance(item, Mapping):
                    masked += int(np.sum(np.asarray(item.get("labels", ())) == IGNORED)) if tokens else 0
                    fields.update(str(name) for name in item if name != SOURCE and tokens is None)
                    drawn[str(item.get(SOURCE))][0] += 1
                    drawn[str(item.get(SOURCE))][1] += tokens or 0
                if time.monotonic() > deadline:
                    wanted = taken
                    break
            seen, streams = seen + taken, streams[1:] + streams[:1] * (taken == wanted)
        counts = report([{"counts": tally.counts()}])
    sizes, shares = np.array(lengths, np.int64), _shares(pipe)
    # Where items carry no label, the mix's own counts stand in; they include what buffers still hold.
    served = {name: (row["samples"], row["tokens"]) for name, row in counts["sources"].items()}
    served = {name: (a, b) for name, (a, b) in drawn.items()} if shares.keys() & drawn.keys() else served
    sources = {
        name: dict(zip(("weight", "samples", "tokens"), (w, *served.get(name, (0, 0))), strict=True))
        for name, w in shares.items()
    }
    spread = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    total = int(sizes.sum()) if tokenized else 0
    return Description(
        items=seen,
        complete=not streams,
        files_seen=len(tally.files),
        files=files,
        unit="tokens" if tokenized else "characters",
        lengths={name: float(figure(sizes)) for name, figure in spread.items() if len(sizes)},  # type: ignore[operator]
        histogram=_histogram(sizes),
        sources=sources,
        padding=1 - total / (len(sizes) * max(pipe.row_length or 0, int(sizes.max()))) if total else None,
        masked=masked / total if total else None,
        fields=dict(fields.most_common(40)),
        left_out=counts["left_out"],
    )
