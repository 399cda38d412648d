"""Pipes: immutable recipes that open cursors."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch.utils.data import IterDataPipe

from .context import Context, Run, process_context, process_rank
from .cursor import Cursor, State
from .iterator import PipeIterator, ambient_opener
from .process import called_from


class Pipe(IterDataPipe):
    """A recipe. It checks and stores its arguments and does no I/O; all that moves is in its cursor."""

    stage: ClassVar[str]  # Its name in states, which makes it part of their format.
    # Our resumable forms of methods whose names torch has taken on IterDataPipe.
    own_methods: ClassVar[dict[str, Callable[..., Any]]] = {}
    # False where lanes or a replay would see upstream items under different clocks.
    passes_clock: ClassVar[bool] = True
    # What a cache must know of a stage: whether its settings can't vouch for its output, and
    # whether the output differs from epoch to epoch.
    runs_user_code = False
    reads_epoch = False

    if TYPE_CHECKING:  # Assigned below the class.

        def __iter__(self) -> PipeIterator: ...

    def open(self, context: Context, state: State | None = None) -> Cursor:
        raise NotImplementedError

    def settings(self, run: Run) -> State:
        """All that decides this stage's output, as JSON data. Never a credential or a location."""
        return {}

    def contents(self, run: Run) -> Any:
        """More JSON data for a cache's key: what shows a change, but would be too strict to bar a resume."""
        return None

    @property
    def inputs(self) -> Mapping[str, "Pipe"]:
        """The upstream pipes by name. A stage's only input has the name ""."""
        return {}

    def upstream(self) -> Iterator["Pipe"]:
        """This pipe, and then all that it reads from."""
        yield self
        for source in self.inputs.values():
            yield from source.upstream()

    @property
    def endless(self) -> bool:
        """Whether no lane can ever end."""
        return False

    @property
    def unbounded(self) -> bool:
        """Whether some lane may never end."""
        return self.endless or any(pipe.unbounded for pipe in self.inputs.values())

    @property
    def clocked(self) -> bool:
        """Whether the items can depend on the clock at which they are pulled."""
        return self.passes_clock and any(pipe.clocked for pipe in self.inputs.values())

    @property
    def sharding(self) -> set[bool]:
        """For the sources under this pipe: holds True if any is split by rank, False if any is not."""
        return {found for pipe in self.inputs.values() for found in pipe.sharding} or {True}

    @property
    def row_length(self) -> int | None:
        """The `seq_len` that all items were cut to, if they were."""
        lengths = [pipe.row_length for pipe in self.inputs.values()]
        return max(length or 0 for length in lengths) if lengths and all(lengths) else None

    def length(self, context: Context) -> int | None:
        """The number of items in the context's lane, where that is known without reading."""
        return None

    def narrow(self, context: Context) -> Context:
        """The lanes that this pipe's items are really spread over."""
        return context if True in self.sharding else context.without_ranks()

    def recipe(self, run: Run) -> State:
        """The fingerprint: this stage's settings and those of all that is upstream."""
        return run.shared((self, "recipe"), lambda: self._recipe(run))

    def _recipe(self, run: Run) -> State:
        upstream = {name: pipe.recipe(run) for name, pipe in self.inputs.items()}
        links = {"source": upstream[""]} if "" in upstream else {"sources": upstream} if upstream else {}
        return {"stage": self.stage, **self.settings(run), **links}

    def iterate(self, rank: int, world_size: int) -> PipeIterator:
        if world_size > 1 and True in self.sharding and called_from("accelerate.data_loader"):
            raise ValueError(
                "this pipe shards itself by rank, and Accelerate would shard it again and lose data. "
                "Use sf.accelerate_loader or sf.LoaderTrainer"
            )
        return PipeIterator(self, process_context(rank, world_size))

    def resume(self, state: Mapping[str, Any]) -> PipeIterator:
        """An iterator that continues from `iter(pipe).state_dict()`."""
        iterator = self.iterate(*self._rank())
        iterator.load_state_dict(state)
        return iterator

    def _rank(self) -> tuple[int, int]:
        rank = process_rank()
        return self.__dict__.get("_sender_rank", rank) if rank == (0, 1) else rank

    def __len__(self) -> int:
        length = self.length(self.narrow(process_context(*self._rank())))
        if length is None:
            raise TypeError(f"the length of {self!r} is not known without reading it")
        return length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in Pipe.own_methods:
            method = Pipe.own_methods[name]
            return functools.update_wrapper(functools.partial(method, self), method, assigned=("__doc__",))
        return super().__getattr__(name)

    def __getstate__(self) -> State:
        # A DataLoader pickles a pipe to find stages that it can reseed and shard. Ours do both
        # themselves, so it is shown nothing.
        if IterDataPipe.getstate_hook is not None:
            return {}
        # A spawned worker has no process group, so it is told the rank of the process it serves.
        if called_from("multiprocessing.popen_"):
            return {**self.__dict__, "_sender_rank": self._rank()}
        return self.__dict__

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pipe":
        return self

    def apply_sharding(self, *_: Any, **__: Any) -> None:
        """Does nothing. Its presence makes torch refuse a ShardingFilter that would shard us again."""

    def __repr__(self) -> str:
        if "" in self.inputs:
            return f"{self.inputs['']!r}.{self.stage}()"
        return f"{self.stage}({', '.join(f'{name}={pipe!r}' for name, pipe in self.inputs.items())})"

    __str__ = __repr__


def _iterate(pipe: Pipe) -> Any:
    opener = ambient_opener.get()
    return opener(pipe) if opener else pipe.iterate(*pipe._rank())


# Assigned here because torch wraps an `__iter__` in a class body: the wrapper costs time for each
# item, allows one iterator at a time, and hides `state_dict` from Protocol checks.
Pipe.__iter__ = _iterate  # type: ignore[method-assign, assignment]
