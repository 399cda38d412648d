"""The members of a tar stream.

`tarfile` parses the headers but doesn't walk them: it takes a damaged or cut header for the end of
the archive, and keeps every header that it has seen.
"""

import re
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from ..storage.content import Content
from ..storage.decompress import CHUNK_BYTES, BadData

_BLOCK = 512
_NOTES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)


class Member(NamedTuple):
    name: str
    size: int
    chunks: Iterator[bytes]  # Good until the next member is asked for.
    unit: int | None = None


def _header(block: bytes) -> tarfile.TarInfo:
    return tarfile.TarInfo.frombuf(block, "utf-8", "replace")


def is_tar(head: bytes) -> bool:
    try:
        return head[257:262] == b"ustar" and _header(head[:_BLOCK]) is not None
    except tarfile.TarError:
        return False


def tar_members(content: Content) -> Iterator[Member]:
    stream, left = content.stream(), 0

    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise BadData("the tar archive is cut short")
        return data

    def body() -> Iterator[bytes]:
        nonlocal left
        while left:
            chunk = read(min(left, CHUNK_BYTES))
            left -= len(chunk)
            yield chunk

    notes: dict[bytes, bytes] = {}
    at_end = False
    while not at_end or stream.peek(1):  # Archives may be joined, so zeros are not yet the end.
        block = read(_BLOCK)
        if at_end := not block.strip(b"\0"):
            continue
        try:
            info = _header(block)
        except tarfile.TarError as error:
            raise BadData(f"the tar archive is damaged: {error}") from None
        if info.size < 0 or (info.type in _NOTES and info.size > 2**20):
            raise BadData(f"the tar archive is damaged: a header claims {info.size:,} bytes")
        if info.type in _NOTES:
            note = read(-(-info.size // _BLOCK) * _BLOCK)[: info.size]
            if info.type == tarfile.GNUTYPE_LONGNAME:
                notes[b"path"] = note.rstrip(b"\0")
            elif info.type == tarfile.XHDTYPE:
                notes.update(re.findall(rb"(?m)^\d+ (path|size(?==\d+$)|GNU\.sparse)[.\w]*=(.*)$", note))
            continue
        name = notes[b"path"].decode(errors="replace") if b"path" in notes else info.name
        if info.islnk() or info.issym() or info.issparse() or b"GNU.sparse" in notes:
            yield Member(name, 0, _unreadable())
        elif info.isreg():
            left = size = int(notes.get(b"size", info.size))
            yield Member(name, size, body())
            for _ in body():
                pass
            read(-size % _BLOCK)
        notes = {}


def _unreadable() -> Iterator[bytes]:
    raise BadData("a link or a sparse file can't be read from a stream; leave it out with members=")
    yield
