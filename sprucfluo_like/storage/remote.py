"""Reading remote files in ranges, ahead of need.

Requests run on fsspec's event loop, one thread for the whole process, where they can be cancelled
at once. Ranges, unlike one long download, don't time out while training is slow to ask for more.
"""

import asyncio
import concurrent.futures
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

from fsspec import asyn

from ..core.context import Run
from ..core.state import digest
from .files import HEAD_BYTES, Entry, File, Store
from .options import Network
from .retry import retrying

T = TypeVar("T")

AHEAD_BYTES = 128 * 2**20  # Shared by the open files of a run.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_AHEAD = 2**17, 2**21, 4
_LOOKUPS_AT_ONCE = 64


def _start(work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    return asyncio.run_coroutine_threadsafe(work, asyn.get_loop())


class Traffic:
    """A run's requests, which another thread can abort."""

    def __init__(self, run: Run) -> None:
        self.open_files = 0
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._aborted = False
        run.on_abort.append(self._abort)

    def start(self, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        future = _start(work)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        if self._aborted:
            future.cancel()
        return future

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def _abort(self) -> None:
        self._aborted = True
        for future in self._pending.copy():
            future.cancel()


def finish(work: Coroutine[Any, Any, None]) -> None:
    """Runs a clean-up. The garbage collector may ask for one on the loop's own thread, or at exit."""
    future = _start(work)
    if threading.current_thread() is not asyn.iothread[0] and threading.main_thread().is_alive():
        concurrent.futures.wait([future], timeout=2)


async def gather_in_order(calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Runs a bounded number at once. The first failure in the given order is raised."""
    results: list[T] = []
    running: deque[asyncio.Future[T]] = deque()
    try:
        for call in calls:
            running.append(asyncio.ensure_future(call()))
            if len(running) == _LOOKUPS_AT_ONCE:
                results.append(await running.popleft())
        while running:
            results.append(await running.popleft())
        return results
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


class Reader(ABC):
    """Fetches ranges of one version of one file."""

    def __init__(self, entry: Entry, network: Network) -> None:
        self.entry, self.network = entry, network
        self.size, self.version = entry.size, entry.version  # Learned from the first reply if unknown.

    @property
    def is_sequential(self) -> bool:
        """Whether going back means starting again."""
        return False

    @abstractmethod
    async def _append(self, data: bytearray, start: int, stop: int) -> None:
        """Appends the range, or its part before the end of the file. What came before a failure stays."""

    async def fetch(self, start: int, stop: int) -> bytes:
        data = bytearray()

        async def attempt() -> None:
            end = stop if self.size is None else min(stop, self.size)
            if start + len(data) < end:
                await self._append(data, start + len(data), end)

        await retrying(attempt, self.entry.location, self.network, lambda: start + len(data))
        return bytes(data)

    async def close(self) -> None:  # noqa: B027
        """Drops any connection that is held between ranges."""


class RemoteStore(Store):
    def __init__(self, run: Run, network: Network) -> None:
        self.network = network
        self.cleanup = run.cleanup
        self.traffic = run.shared("traffic", lambda: Traffic(run))
        self.wrap_reader: Callable[[Reader], Reader] = lambda reader: reader

    @abstractmethod
    def reader(self, entry: Entry) -> Reader: ...

    def open(self, entry: Entry) -> File:
        return _RemoteFile(entry, self.wrap_reader(self.reader(entry)), self.traffic, self.network.check_versions)


class _Block(NamedTuple):
    start: int
    stop: int
    data: "concurrent.futures.Future[bytes]"


class _RemoteFile(File):
    def __init__(self, entry: Entry, reader: Reader, traffic: Traffic, checks_versions: bool) -> None:
        super().__init__(entry)
        self._checks_versions = checks_versions
        self._reader, self._traffic = reader, traffic
        traffic.open_files += 1
        self._head = self._request(0, HEAD_BYTES)
        self._blocks: deque[_Block] = deque()  # Consecutive.
        self._expected: tuple[int, float] = (0, 0)

    @property
    def size(self) -> int | None:
        self.head  # noqa: B018 (the first reply may tell the size)
        return self._reader.size

    def marks(self) -> dict[str, str]:
        marks, reader = super().marks(), self._reader
        if reader.version is not None and self._checks_versions:
            # A version means something only at its own address, so a copy elsewhere has another key.
            marks[f"version at {digest(self.entry.location.encode())}"] = digest(reader.version.encode())
        return marks

    def _request(self, offset: int, stop: int) -> _Block:
        return _Block(offset, stop, self._traffic.start(self._reader.fetch(offset, stop)))

    def expect(self, start: int, stop: int | None) -> None:
        self._expected = (start, float("inf") if stop is None else stop)
        self._move_to(max(start, HEAD_BYTES))

    def _move_to(self, offset: int) -> None:
        """Drops the blocks that are of no use from `offset` on, and asks for the expected ones."""
        blocks = self._blocks
        while blocks and not blocks[0].start <= offset < blocks[0].stop:
            blocks.popleft().data.cancel()
        first, stop = self._expected
        if self._reader.size is not None:
            stop = min(stop, self._reader.size)
        room = AHEAD_BYTES // (self._traffic.open_files * _BLOCKS_AHEAD)
        size = min(max(room, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        while len(blocks) < _BLOCKS_AHEAD and first <= (start := blocks[-1].stop if blocks else offset) < stop:
            blocks.append(self._request(start, int(min(start + size, stop))))

    def _read_at(self, offset: int, size: int) -> bytes:
        parts, stop = [], offset + size
        while offset < stop:
            block = self._head
            if offset >= block.stop:
                self._move_to(offset)
                if not self._blocks:
                    self._blocks.append(self._request(offset, max(stop, offset + HEAD_BYTES)))
                block = self._blocks[0]
            data = block.data.result()
            parts.append(data[offset - block.start : stop - block.start])
            offset = block.stop
            if len(data) < block.stop - block.start:
                break
        return b"".join(parts)

    def close(self) -> None:
        if not self.closed:
            self._traffic.open_files -= 1
            for block in (self._head, *self._blocks):
                block.data.cancel()
            self._blocks.clear()
            _start(self._reader.close())
        super().close()
