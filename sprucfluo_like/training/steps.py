"""Running one rank's lanes, a step at a time, ahead of the training loop."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory
from torchdata.nodes import BaseNode, PinMemory, Prefetcher

from ..core.context import Context, Run
from ..core.cursor import State, call
from ..core.errors import DataError
from ..core.iterator import ambient_opener, open_whole
from ..core.packs import Pack
from ..core.pipe import Pipe
from ..core.process import Forks
from ..core.samples import SOURCE, token_count
from .batch import Batch, BatchInfo
from .checkpoint import Position
from .collate import BatchMaker
from .plan import Plan

_HOLE: Any = object()

Transform = Callable[[Any, BatchInfo], Any]


@dataclass
class Step:
    batches: list[Any]
    infos: list[BatchInfo]
    samples: int  # This rank's.
    labels: int
    alive: bool  # Whether a later step may hold samples.
    after: Position
    sequences: int = 0  # With packs opened, and with those handed out before a resume.
    labels_cut: int = 0

    def pin_memory(self) -> "Step":
        self.batches = [pin_memory(batch) for batch in self.batches]
        return self


class _Lane:
    def __init__(self, pipe: Pipe, context: Context, state: State | None) -> None:
        self.clock = context.clock
        self.ended = state["ended"] if state else False
        self._counts = state["counts"] if state else {}
        self.samples, self.tokens = self._counts.get("samples", 0), self._counts.get("tokens", 0)
        self.cursor = pipe.open(context, state["source"] if state else None)

    def pull(self) -> Any:
        try:
            item = self.cursor.__next__()  # Python inlines this call, and not that of `next`.
        except StopIteration:
            self.ended = True
            return _HOLE
        self.ended = False
        self.samples += 1
        self.tokens += item.tokens() if type(item) is Pack else token_count(item) or 0
        return item

    def state(self) -> State:
        counts = {**self._counts, "samples": self.samples, "tokens": self.tokens}
        return {"source": self.cursor.state(), "ended": self.ended, "counts": counts}


class _Steps(BaseNode[Step | BaseException]):
    """Errors come as items, since the prefetcher would rewrite their messages."""

    def __init__(
        self, pipe: Pipe, run: Run, plan: Plan, position: Position, make_batch: BatchMaker, transform: Transform | None
    ) -> None:
        super().__init__()
        self._transform = transform
        self._run, self._plan, self._position, self._make_batch = run, plan, position, make_batch
        self._has_rows, self._endless = pipe.row_length is not None, pipe.endless
        self._lanes: dict[int, _Lane] = {}
        self._busy, self._stopped = threading.Lock(), False
        run.lanes_here = len(plan.own_lanes)
        # The first epoch is a bare pipe's. The others are negative, to differ from a cycle's.
        epochs = (-position.epoch,) if position.epoch else ()
        try:
            for number in plan.own_lanes:
                context = Context(number, plan.lanes, epochs=epochs, run=run)
                self._lanes[number] = _Lane(pipe, context, position.lanes.get(number))
        except BaseException:
            self.close()
            raise

    def get_state(self) -> State:
        return {}  # Each step carries the position after it.

    def next(self) -> Step | BaseException:
        token = ambient_opener.set(open_whole)
        try:
            with self._busy:
                if self._stopped:
                    raise StopIteration
                try:
                    return self._step()
                except BaseException as error:
                    self._stopped = True
                    return error
        finally:
            ambient_opener.reset(token)
            if self._stopped:
                self.close()

    def _pull(self) -> tuple[list[Any], list[int]]:
        """What stands in this rank's slots, and each one's number in the step."""
        plan, position = self._plan, self._position
        clock = position.timeline.position(position.step)
        in_epoch = clock - position.timeline.position(position.epoch_start)
        lanes, count, items = self._lanes, plan.lanes, []
        numbers = [
            number
            for bundle in plan.bundles
            for number in range((bundle - in_epoch) % plan.bundle_count, plan.step_size, plan.bundle_count)
        ]
        for number in numbers:
            lane = lanes[(in_epoch + number) % count]
            lane.clock.position = clock + number
            # A lane that has ended is asked again, since new weights may have given it a source.
            items.append(_HOLE if self._stopped else lane.pull())
        first = plan.slots.start - plan.bundles.start * plan.bundle_size
        return items[first : first + len(plan.slots)], numbers[first : first + len(plan.slots)]

    def _step(self) -> Step:
        plan, position = self._plan, self._position
        items, numbers = self._pull()
        first, has_packs = plan.slots.start, Pack in map(type, items)
        filled = [index for index, item in enumerate(items) if item is not _HOLE]
        sequences = len(_unpacked([items[index] for index in filled]) if has_packs else filled)
        if position.handed_out:
            filled = sorted(set(filled).difference(slot - first for slot in position.handed_out))
        lanes = {number: lane.state() for number, lane in self._lanes.items()}
        self._position = Position(
            position.timeline, position.step + 1, position.epoch, position.epoch_start, lanes=lanes
        )
        step = Step([], [], 0, 0, self._endless or not all(lane.ended for lane in self._lanes.values()), self._position)
        step.sequences = sequences
        for index, slots in enumerate(plan.batches):
            own = filled[bisect_left(filled, slots.start - first) : bisect_left(filled, slots.stop - first)]
            samples = [items[i] for i in own]
            rows = _unpacked(samples) if has_packs else samples
            sources = [_take_source(row) for row in rows] if SOURCE in self._run.extras else None
            fillers = (len(slots) or 1) - len(samples)
            batch, labels = self._make_batch(rows, len(rows) + fillers, not samples and self._expects_tokens())
            last = index == len(plan.batches) - 1
            info = BatchInfo(position.step, position.epoch, index, last, samples, [numbers[i] for i in own], sources)
            info.step_size = plan.step_size
            if self._transform is not None:
                batch, before = _transformed(self._transform, batch, info), labels
                labels = self._make_batch.count_labels(batch) if samples and isinstance(batch, Batch) else 0
                step.labels_cut += before - labels
            step.batches.append(batch)
            step.infos.append(info)
            step.samples += len(samples)
            step.labels += labels
        return step

    def _expects_tokens(self) -> bool:
        used = [lane for lane in self._lanes.values() if lane.samples]
        return any(lane.tokens for lane in used) if used else self._has_rows

    def close(self) -> None:
        """If a thread is in the middle of a step, it is hurried, and closes the lanes itself."""
        self._stopped = True
        if not self._busy.acquire(blocking=False):
            for abort in self._run.on_abort:
                abort()
            return
        try:
            while self._lanes:
                self._lanes.popitem()[1].cursor.close()
            self._run.close()
        finally:
            self._busy.release()


def _unpacked(samples: list[Any]) -> list[Any]:
    return [row for sample in samples for row in (sample if type(sample) is Pack else [sample])]


def _transformed(transform: Transform, batch: Any, info: BatchInfo) -> Any:
    batch = call(lambda batch: transform(batch, info), batch)
    return Batch(batch) if isinstance(batch, Mapping) else batch


def _take_source(sample: Any) -> str | None:
    if not hasattr(sample, "keys") or SOURCE not in sample:
        raise DataError("sources=True needs dicts or rows from a mix, with no later stage that makes them anew")
    return sample.pop(SOURCE)


class StepStream:
    """Opens the lanes at once. Its threads start with the first step that is asked for."""

    def __init__(
        self,
        pipe: Pipe,
        run: Run,
        plan: Plan,
        position: Position,
        make_batch: BatchMaker,
        transform: Transform | None,
        prefetch: int,
        pin: bool,
    ) -> None:
        self.run, self._forks = run, Forks.count
        self._steps = _Steps(pipe, run, plan, position, make_batch, transform)
        self._pin_here = pin and not prefetch
        self._nodes: list[Any] = [self._steps]
        if prefetch - pin > 0:  # The pinning thread holds a step of its own.
            self._nodes.append(Prefetcher(self._nodes[-1], prefetch - pin, snapshot_frequency=0))
        if pin and prefetch:
            self._nodes.append(PinMemory(self._nodes[-1], "cuda", snapshot_frequency=0))

    @property
    def inherited(self) -> bool:
        return self._forks != Forks.count

    def next(self) -> Step:
        step = next(self._nodes[-1])
        if isinstance(step, BaseException):
            raise step
        return step.pin_memory() if self._pin_here else step

    def close(self) -> None:
        if self.inherited:
            Forks.inherited.append(self)
            return
        self._steps.close()
        for node in self._nodes[1:]:
            if node._it is not None:  # torchdata 0.11 has no public way to end a node's thread.
                node._it._shutdown()
