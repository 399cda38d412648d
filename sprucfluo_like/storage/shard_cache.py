"""Remote files on the local disk, in blocks, shared by all processes that name the same folder."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.cache_files import PREFIX, read_checked, warn_unwritable, write_checked
from ..core.context import Run
from ..core.state import json_digest
from .remote import Reader

FOLDER = f"{PREFIX}shards-v1"
BLOCK_BYTES = 2**20
_ABANDONED_SECONDS = 600


@asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    """The system releases the lock of a process that is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False)
    while True:
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            await asyncio.sleep(0.01)
    try:
        yield
    finally:
        lock.release()


class ShardCache:
    def __init__(self, folder: Path, limit: int, run: Run) -> None:
        self._folder, self._limit, self._run = folder / FOLDER, limit, run

    def wrap(self, reader: Reader) -> Reader:
        if reader.entry.version is None or reader.entry.size is None:
            self._run.warn_once("cache_dir is not used for files without a known size and version: they could go stale")
            return reader
        return _CachedReader(reader, self)

    async def block(self, reader: Reader, number: int) -> bytes | memoryview:
        entry = reader.entry
        key = json_digest([ascii(entry.path), ascii(entry.location), entry.size, entry.version, number])
        path, data = self._folder / f"{key}.block", None
        try:
            if (data := read_checked(path)) is None:
                async with _locked(self._folder / "locks" / key[:3]):  # Others wait, and then find the block.
                    if (data := read_checked(path)) is None:
                        data = await reader.fetch(number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES)  # type: ignore[assignment]
                        await self._store(path, data)  # type: ignore[arg-type]
            with suppress(OSError):
                os.utime(path)
        except OSError as error:
            warn_unwritable(self._folder.parent, error, self._run)
        return await reader.fetch(number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES) if data is None else data

    async def _store(self, path: Path, data: bytes) -> None:
        size, tally = len(data) + 8, self._folder / "used"
        if size > self._limit:
            return
        async with _locked(self._folder / "locks" / "used"):
            # The tally is raised first, so that a crash can only overstate it, until the next count.
            saved = read_checked(tally)
            used = None if saved is None else int(bytes(saved))
            if used is None or used + size > self._limit:
                used = self._evict(min(self._limit * 9 // 10, self._limit - size))
            write_checked(tally, str(used + size).encode(), self._run)
            write_checked(path, data, self._run)

    def _evict(self, target: int) -> int:
        """Deletes the blocks that were used longest ago, and returns the size of the rest."""
        blocks = []
        for file in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                status = file.stat()
                if file.name.endswith(".block"):
                    blocks.append((status.st_mtime_ns, status.st_size, file.path))
                elif file.name.endswith(".tmp") and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(file.path)
        used = sum(size for _, size, _ in blocks)
        for _, size, path in sorted(blocks):
            if used <= target:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used


class _CachedReader(Reader):
    def __init__(self, reader: Reader, cache: ShardCache) -> None:
        super().__init__(reader.entry, reader.network)
        self._reader, self._cache, self._turn = reader, cache, asyncio.Lock()

    async def _append(self, data: bytearray, start: int, stop: int) -> None:
        async with self._turn if self._reader.is_sequential else nullcontext():
            for number in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
                block, offset = await self._cache.block(self._reader, number), number * BLOCK_BYTES
                data += block[max(start - offset, 0) : stop - offset]

    async def close(self) -> None:
        await self._reader.close()
