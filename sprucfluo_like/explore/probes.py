"""A copy of a recipe with a watcher after each stage. The recipe itself carries no such cost."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.data import IterDataPipe

from ..core.context import Context, Run, Timeline
from ..core.cursor import Cursor, State
from ..core.foreign import as_pipe
from ..core.iterator import PipeIterator
from ..core.pipe import Pipe
from ..core.samples import POSITIONS, SOURCE
from ..core.stage import Stage
from ..corpus import load_records
from ..stages.cache import Cache
from ..stages.mix import Mix
from ..training.loader import Loader


def pipe_of(data: Any) -> Pipe:
    """A pipe, a Loader's pipe, or the records at a path."""
    if isinstance(data, (str, os.PathLike, list, tuple)):
        return load_records(data)
    pipe = as_pipe(data.pipe if isinstance(data, Loader) else data)
    if any(isinstance(vars(stage).get("items"), Iterator) for stage in pipe.upstream()):
        raise ValueError("the recipe reads an iterator, which a look would use up; pass its function to from_iterable")
    return pipe


def new_run(pipe: Pipe) -> Run:
    """For a look at the start of a stream. Curricula that count on a Loader stand at their first step."""
    has_cache = any(isinstance(stage, Cache) for stage in pipe.upstream())  # Extras would start another.
    run = Run(frozenset() if has_cache else frozenset([SOURCE, POSITIONS]))
    if not any(vars(stage).get("samples_per_step") for stage in pipe.upstream()):
        run.timeline = Timeline(((0, 0, 2**40),))
    return run


def look(pipe: Pipe, run: Run) -> "closing[PipeIterator]":
    return closing(PipeIterator(pipe, Context(run=run)))


@dataclass(eq=False)
class Node:
    pipe: Pipe
    path: str  # The mixes' names for its branch.
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        for child in self.children:
            yield from child.walk()
        yield self


Watch = Callable[[Node, Cursor, Context, State | None], Cursor]


class Probe(Stage):
    """Leaves no mark on fingerprints or states, so checkpoints fit the copy."""

    stage = "probe"

    def __init__(self, node: Node, watch: Watch) -> None:
        super().__init__(node.pipe)
        self.node, self._watch = node, watch

    def recipe(self, run: Run) -> State:
        return self.source.recipe(run)

    def length(self, context: Context) -> int | None:
        return self.source.length(context)

    def open(self, context: Context, state: State | None = None) -> Cursor:
        return self._watch(self.node, self.source.open(context, state), context, state)

    def __repr__(self) -> str:
        return repr(self.source)


class Watcher(Cursor):
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor

    def state(self) -> State:
        return self.cursor.state()

    def close(self) -> None:
        self.cursor.close()


def probed(pipe: Pipe, watch: Watch, scratch: Path | None = None, parent: Node | None = None, path: str = "") -> Probe:
    """What lies under a cache is watched only if the cache can be moved to an empty `scratch` folder."""
    node = Node(twin := copy.copy(pipe), path, parent)

    def below(source: IterDataPipe, name: str = "") -> Probe:
        probe = probed(as_pipe(source), watch, scratch, node, path + name)
        node.children.append(probe.node)
        return probe

    if isinstance(twin, Mix):
        twin.sources = {name: below(source, f"{name}/") for name, source in twin.sources.items()}
    elif isinstance(twin, Stage) and (scratch or not isinstance(twin, Cache)):
        twin.source = below(twin.source)
    if isinstance(twin, Cache) and scratch:
        twin.folder = scratch
    return Probe(node, watch)
