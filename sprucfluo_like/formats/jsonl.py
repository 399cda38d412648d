"""JSON Lines, and the decoding of one JSON record."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from ..storage.content import Content
from ..storage.decompress import BadData
from .base import Chunk, ReadOptions, Request
from .encoding import not_utf8
from .lines import read_lines

_ORJSON_DEPTH = 1024
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _check_depth(data: bytes, limit: int) -> None:
    if data.count(b"[") + data.count(b"{") <= limit:
        return
    brackets, depth = _STRING.sub(b"", data).translate(None, _ALL_BUT_BRACKETS), 0
    for start in range(0, len(brackets), 2**16):
        opens = np.frombuffer(brackets[start : start + 2**16], np.uint8) & 2  # Set in "[" and "{" alone.
        depths = depth + np.cumsum(opens.astype(np.int64) - 1)
        if depths.max() > limit:
            raise BadData(f"the JSON is nested more than {limit} deep; raise it with sf.Limits(json_depth=...)")
        depth = int(depths[-1])


def _decode_slowly(data: bytes, depth: int) -> Any:
    """Python's parser takes all that its `dumps` writes: NaN, huge integers, half a surrogate pair."""
    _check_depth(data, depth)
    try:
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        return json.loads(data.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except json.JSONDecodeError as error:
        shown = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise BadData(f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}, in {shown!r}") from None
    except (RecursionError, ValueError) as error:
        raise BadData(f"the JSON is more than Python can hold: {error}") from None


def json_decoder(options: ReadOptions) -> Callable[[bytes], Any]:
    depth, whole_records = options.limits.json_depth, options.text_key is None

    def decode(data: bytes) -> Any:
        if depth < _ORJSON_DEPTH:
            _check_depth(data, depth)
        # orjson would round an integer of more than 64 bits to a float.
        if whole_records and b"0" * 19 in data.translate(_DIGITS_AS_ZERO):
            return _decode_slowly(data, depth)
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            return _decode_slowly(data, depth)

    return decode


def read_jsonl(content: Content, request: Request) -> Iterator[Chunk]:
    return read_lines(content, request, json_decoder(request.options))
