"""Cutting content into lines, and a plain file into byte ranges of whole lines."""

import codecs
import functools
import io
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from ..storage.content import Content, file_chunks
from ..storage.decompress import BadData
from ..storage.files import File
from .base import BadPlace, Chunk, Request, too_large

# To name a line, the lines before a byte range are counted, unless that would read more than this.
_COUNT_LINES_UP_TO = 2**28


def line_batches(chunks: Iterator[bytes], request: Request) -> Iterator[list[bytes]]:
    """Whole lines with their ends. Raises BadData once the lines before the damage are out."""
    limits, size = request.options.limits, 0
    parts: list[bytes] = []
    for chunk in chunks:
        lines = io.BytesIO(chunk).readlines()
        if not lines:
            continue
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        if lines:
            lines[0], parts, size = b"".join([*parts, lines[0]]), [], 0
            if max(map(len, lines)) > limits.record_bytes + 2:
                yield lines[: next(i for i, line in enumerate(lines) if len(line) > limits.record_bytes + 2)]
                raise BadData(too_large(limits))
            yield lines
        parts.append(rest)
        size += len(rest)
        if size > limits.record_bytes + 2:
            raise BadData(too_large(limits))
    if size:
        yield [b"".join(parts)]


def with_line_feeds(content: Content) -> None:
    """Old Macintosh files end their lines with a carriage return alone."""
    if b"\r" in content.head[:-1] and b"\n" not in content.head:
        content.chunks, content.file = (chunk.replace(b"\r", b"\n") for chunk in content.chunks), None


def _next_line_start(file: File, offset: int, stop: int) -> int:
    """The first place from `offset` on where a line begins, or `stop` if none does before it."""
    if offset == 0:
        return 0
    offset -= 1
    for chunk in file_chunks(file, offset, stop):
        if (found := chunk.find(b"\n")) >= 0:
            return offset + found + 1
        offset += len(chunk)
        if offset >= stop:
            break
    return stop


def _lines_before(file: File, offset: int) -> int:
    return sum(file.read_at(at, min(2**22, offset - at)).count(b"\n") for at in range(0, offset, 2**22))


def read_lines(content: Content, request: Request, decode: Callable[[bytes], Any]) -> Iterator[Chunk]:
    """A record for each line that isn't blank. A byte range holds the lines that begin in it."""
    with_line_feeds(content)
    file, chunks, start, stop = content.file, content.chunks, 0, None
    if file is not None:
        start, stop = request.span(file.size or 0)
        start = _next_line_start(file, start, stop)
        if start >= stop:
            return
        chunks = file_chunks(file, start, stop)
    skipped = functools.cache(lambda: _lines_before(file, start) if file else 0)

    def describe(number: int, offset: int) -> str:
        return f"line {skipped() + number + 1}" if start <= _COUNT_LINES_UP_TO else f"the line at byte {offset:,}"

    def placer(lines: list[bytes], number: int, offset: int) -> Callable[[int], str]:
        @functools.cache
        def starts() -> list[tuple[int, int]]:
            offsets = accumulate(map(len, lines), initial=offset)
            return [
                (number + i, at) for i, (line, at) in enumerate(zip(lines, offsets, strict=False)) if not line.isspace()
            ]

        return lambda index: describe(*starts()[index])

    number, offset = 0, start
    try:
        for lines in line_batches(chunks, request):
            end = offset + sum(map(len, lines))
            while stop is not None and lines and end - len(lines[-1]) >= stop:
                end -= len(lines.pop())
            if offset == 0 and lines:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8) or b" "
            records = [line for line in lines if not line.isspace()]
            yield Chunk(records, decode, placer(lines, number, offset), offset if file else None)
            number, offset = number + len(lines), end
            if stop is not None and offset >= stop:
                return
    except BadData as error:
        raise BadPlace(describe(number, offset), str(error)) from None
