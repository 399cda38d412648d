"""The local disk."""

import glob
import os
import stat
from typing import BinaryIO

import xxhash

from .files import HEAD_BYTES, AccessError, Entry, File, Store, changed

_SAMPLED_BLOCKS = 64


def local_path(url: str) -> str:
    return os.path.abspath(os.path.expanduser(url.removeprefix("file://").removeprefix("local://")))


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _unreadable(path: str, error: OSError) -> AccessError:
    return AccessError(f"{path}: {'no such file' if isinstance(error, FileNotFoundError) else error.strerror}")


class LocalStore(Store):
    def __init__(self) -> None:
        self.samples: dict[str, str] = {}

    def _entry(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except OSError as error:
            raise _unreadable(path, error) from error
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise AccessError(f"{path}: not a regular file, so it could be neither shared out nor resumed")
        return Entry(self, path, path, status.st_size, _version(status))

    def lookup(self, urls: list[str], sizes: bool) -> list[Entry | None]:
        return [self._entry(local_path(url)) for url in urls]

    def glob(self, pattern: str) -> dict[str, Entry | None]:
        pattern = os.path.expanduser(pattern.removeprefix("file://").removeprefix("local://"))
        paths = glob.glob(pattern, recursive=True)
        if not paths:  # Brackets may be part of a folder's name.
            paths = glob.glob(pattern.replace("[", "[[]"), recursive=True)
        return dict(zip(map(local_path, paths), self.lookup(paths, True), strict=True))

    def walk(self, folder: str) -> dict[str, Entry]:
        def fail(error: OSError) -> None:
            raise _unreadable(error.filename, error) from error

        root, found, visited = local_path(folder), {}, set()
        for parent, folders, names in os.walk(root, onerror=fail, followlinks=True):
            folders.sort()
            if os.path.realpath(parent) in visited:  # A link to a folder that has been read.
                folders.clear()
                continue
            visited.add(os.path.realpath(parent))
            for name in names:
                path = os.path.join(parent, name)
                if entry := self._entry(path):
                    found[os.path.relpath(path, root).replace(os.sep, "/")] = entry
        return found

    def open(self, entry: Entry) -> File:
        return _LocalFile(entry, self.samples)


class _LocalFile(File):
    def __init__(self, entry: Entry, samples: dict[str, str]) -> None:
        super().__init__(entry)
        self._handle: BinaryIO | None = None
        self._samples = samples

    def _read_at(self, offset: int, size: int) -> bytes:
        entry = self.entry
        size = max(min(size, (entry.size or 0) - offset), 0)
        try:
            if self._handle is None:
                self._handle = open(entry.path, "rb", buffering=0)  # noqa: SIM115
            self._handle.seek(offset)
            data = self._handle.read(size)
            while len(data) < size and (more := self._handle.read(size - len(data))):
                data += more
            version = _version(os.fstat(self._handle.fileno()))
        except OSError as error:
            raise _unreadable(entry.path, error) from error
        if version != entry.version or len(data) < size:
            raise changed(entry.location)
        return data

    def marks(self) -> dict[str, str]:
        # Copying a corpus changes its times, so the content speaks: all of it up to 4 MiB, else samples.
        if self.entry.path not in self._samples:
            last, summary = max((self.size or 0) - HEAD_BYTES, 0), xxhash.xxh3_64()
            gaps = min(-(-last // HEAD_BYTES), _SAMPLED_BLOCKS - 1)
            for number in range(1, gaps + 1):
                summary.update(self.read_at(last * number // gaps, HEAD_BYTES))
            self._samples[self.entry.path] = summary.hexdigest()
        return {**super().marks(), "samples": self._samples[self.entry.path]}

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        super().close()
