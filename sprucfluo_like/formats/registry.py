"""The formats by name, and telling which one a file is in."""

from collections.abc import Iterator

from ..storage.content import Content
from .base import Chunk, Request
from .encoding import to_utf8
from .jsonl import read_jsonl


def read(content: Content, request: Request) -> Iterator[Chunk]:
    to_utf8(content, request.options.encoding)
    return read_jsonl(content, request)
