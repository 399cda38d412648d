"""A JSON array, or JSON objects that span lines, read a record at a time."""

import codecs
from collections.abc import Iterator

import numpy as np

from ..storage.content import Content
from ..storage.decompress import BadData
from .base import BadPlace, Chunk, Request, numbered, too_large
from .jsonl import json_decoder

_IS_STRUCTURE = np.isin(np.arange(256), list(b"[]{},"))
_DEPTH_STEP = np.isin(np.arange(256), list(b"[{")).astype(np.int64) - np.isin(np.arange(256), list(b"]}"))


class _Scanner:
    """Finds the brackets and commas that lie outside strings, with the depth after each."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 0, 0, False

    def scan(self, chunk: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        plain = (b"_" + chunk[1:] if self._escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = plain.endswith(b"\\")
        codes = np.frombuffer(plain, np.uint8)
        quotes, places = np.flatnonzero(codes == ord('"')), np.flatnonzero(_IS_STRUCTURE[codes])
        places = places[(np.searchsorted(quotes, places) + self._in_string) % 2 == 0]
        depths = self.depth + np.cumsum(_DEPTH_STEP[codes[places]])
        self._in_string = (self._in_string + len(quotes)) % 2
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places, codes[places], depths


def _values(chunks: Iterator[bytes], request: Request) -> Iterator[list[bytes]]:
    scanner, limits, size = _Scanner(), request.options.limits, 0
    parts: list[bytes] = []
    is_array: bool | None = None
    is_first, is_closed = True, False
    for chunk in chunks:
        if is_array is None:
            if not (chunk := chunk.removeprefix(codecs.BOM_UTF8).lstrip()):
                continue
            is_array = chunk.startswith(b"[")
            scanner.depth, chunk = int(is_array), chunk[is_array:]
        if not chunk:
            continue
        places, codes, depths = scanner.scan(chunk)
        ends = (depths == 0) & (_DEPTH_STEP[codes] < 0) | is_array & (depths == 1) & (codes == ord(","))
        values: list[bytes] = []
        start = 0
        for end, depth in zip(places[ends].tolist(), depths[ends].tolist(), strict=True):
            if is_closed:
                break
            value = b"".join([*parts, chunk[start : end if is_array else end + 1]])
            parts, size, start, is_closed = [], 0, end + 1, is_array and depth == 0
            if len(value) > limits.record_bytes:
                yield values
                raise BadData(too_large(limits))
            if not (is_closed and is_first and not value.strip()):
                values.append(value)
            is_first = False
        yield values
        if is_closed and chunk[start:].strip():
            raise BadData("there is more after the JSON array; if each line is a record, pass format='jsonl'")
        parts.append(b"" if is_closed else chunk[start:])
        size += len(parts[-1])
        if size > limits.record_bytes:
            raise BadData(too_large(limits))
    if not is_closed and (is_array or b"".join(parts).strip()):
        raise BadData("the JSON is cut short, or its quotes or brackets don't match")


def read_json(content: Content, request: Request) -> Iterator[Chunk]:
    decode, count = json_decoder(request.options), 0
    try:
        for values in _values(content.chunks, request):
            yield Chunk(values, decode, numbered("record", count + 1))
            count += len(values)
    except BadData as error:
        raise BadPlace(f"record {count + 1}", str(error)) from None
