"""Any other fsspec file system, S3 and GCS among them."""

import asyncio
import functools
import posixpath
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.context import Run
from .connect import connect
from .files import AccessError, Entry, changed
from .options import Network
from .paths import redact
from .remote import Reader, RemoteStore, gather_in_order
from .retry import retrying

# From this many named files in one folder, listing it takes fewer requests than asking for each.
_LIST_FROM = 32
_VERSION_FIELDS = ("ETag", "crc32c", "md5Hash", "generation", "blob_id", "etag", "mtime", "CRC")


def _version(info: dict[str, Any]) -> str | None:
    return next((str(info[field]).strip('"') for field in _VERSION_FIELDS if info.get(field)), None)


class FileSystemStore(RemoteStore):
    def __init__(self, run: Run, network: Network, url: str, options: dict[str, Any]) -> None:
        super().__init__(run, network)
        self._url, self._options = url, options
        self._filesystem: Any = None
        self._thread: ThreadPoolExecutor | None = None

    @property
    def filesystem(self) -> Any:
        if self._filesystem is None:
            self._filesystem = connect(self._url, self._options)[0]
            # One thread, since few blocking file systems are safe with more.
            self._thread = None if self._filesystem.async_impl else ThreadPoolExecutor(1, "sprucfluo-store")
            self.cleanup.callback(self._disconnect)
        return self._filesystem

    def _disconnect(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False, cancel_futures=True)
        self._filesystem = None  # Its finalizer closes its connections.

    async def call(self, method: str, *args: Any, patience: float = 1, **kwargs: Any) -> Any:
        filesystem = self.filesystem
        if filesystem.async_impl:
            work = getattr(filesystem, f"_{method}")(*args, **kwargs)
        else:
            blocking = functools.partial(getattr(filesystem, method), *args, **kwargs)
            work = asyncio.get_running_loop().run_in_executor(self._thread, blocking)
        return await asyncio.wait_for(work, self.network.timeout * patience)

    def _path(self, url: str) -> str:
        return self.filesystem._strip_protocol(url.partition("::")[0])

    def _location(self, path: str) -> str:
        first, chained, rest = self._url.partition("::")
        return redact(f"{first.removesuffix(self._path(first).lstrip('/'))}{path.lstrip('/')}{chained}{rest}")

    def _entry(self, info: dict[str, Any]) -> Entry | None:
        if info["type"] == "directory" or info["name"].endswith("/"):
            return None
        return Entry(self, info["name"], self._location(info["name"]), info.get("size"), _version(info))

    async def _ask(self, method: str, path: str, **kwargs: Any) -> Any:
        attempt = functools.partial(self.call, method, path, patience=1 if method == "info" else 10, **kwargs)
        return await retrying(attempt, self._location(path), self.network)

    def lookup(self, urls: list[str], sizes: bool) -> list[Entry | None]:
        paths, folders, listed = [self._path(url) for url in urls], defaultdict(list), {}
        for path in paths:
            folders[posixpath.dirname(path)].append(path)
        for folder in (folder for folder, members in folders.items() if len(members) >= _LIST_FROM):
            try:
                listed.update({info["name"]: info for info in self.traffic.wait(self._ask("ls", folder, detail=True))})
            except AccessError:  # Many buckets allow reading and not listing.
                break
        unlisted = [path for path in paths if path not in listed]
        asked = self.traffic.wait(gather_in_order(functools.partial(self._ask, "info", path) for path in unlisted))
        listed.update(zip(unlisted, asked, strict=True))
        return [self._entry({**listed[path], "name": path}) for path in paths]

    def glob(self, pattern: str) -> dict[str, Entry | None]:
        found = self.traffic.wait(self._ask("glob", self._path(pattern), detail=True))
        return {name: self._entry(info) for name, info in found.items()}

    def walk(self, folder: str) -> dict[str, Entry]:
        root = self._path(folder).rstrip("/")
        entries = map(self._entry, self.traffic.wait(self._ask("find", root, detail=True)).values())
        return {entry.path.removeprefix(root).lstrip("/"): entry for entry in entries if entry}

    def reader(self, entry: Entry) -> Reader:
        self.filesystem  # noqa: B018 (connecting may block, which the loop's thread must not)
        return _FileSystemReader(entry, self)


class _FileSystemReader(Reader):
    def __init__(self, entry: Entry, store: FileSystemStore) -> None:
        super().__init__(entry, store.network)
        self._store = store
        self._step = 2**23

    async def _append(self, data: bytearray, start: int, stop: int) -> None:
        while start < stop:
            end = min(start + self._step, stop)
            try:
                part = await self._store.call("cat_file", self.entry.path, start=start, end=end)
            except Exception:
                # These clients give all of a range or nothing, so a poor link gets smaller ones.
                self._step = max((end - start) // 2, 2**12)
                await self._check_version()
                raise
            await self._check_version()
            if len(part) > end - start or (len(part) < end - start and self.size is not None):
                raise ConnectionError(f"asked for {end - start:,} bytes and got {len(part):,}")
            data += part
            if len(part) < end - start:
                return
            start, self._step = end, min(self._step + self._step // 4, 2**23)

    async def _check_version(self) -> None:
        """If the file is the listed one after a read, it was so during the read."""
        self._store.filesystem.invalidate_cache()
        info = await self._store.call("info", self.entry.path)
        if info.get("size") != self.size or (self.network.check_versions and _version(info) != self.version):
            raise changed(self.entry.location)
