"""Plain text: a document for each file, line or paragraph."""

from collections.abc import Callable, Iterator

from ..storage.content import Content
from ..storage.decompress import BadData
from .base import BadPlace, Chunk, ReadOptions, Request, read_all, too_large
from .encoding import not_utf8
from .lines import line_batches, read_lines, with_line_feeds


def decode_text(data: bytes) -> str:
    try:
        return data.decode().removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def text_decoder(options: ReadOptions, strip: str = "") -> Callable[[bytes], dict[str, str]]:
    key = options.text_key or "text"
    return lambda data: {key: decode_text(data).rstrip(strip)}


def read_text(content: Content, request: Request) -> Iterator[Chunk]:
    with_line_feeds(content)
    if content.file is None or len(range(*request.span(1))):  # Other lanes needn't read it.
        yield Chunk([read_all(content.chunks, request)], text_decoder(request.options), lambda _: "the whole text")


def read_text_lines(content: Content, request: Request) -> Iterator[Chunk]:
    return read_lines(content, request, text_decoder(request.options, "\r\n"))


def numbered_lines(content: Content, request: Request) -> Iterator[tuple[int, bytes]]:
    with_line_feeds(content)
    number = 0
    try:
        for lines in line_batches(content.chunks, request):
            if number == 0 and lines:
                lines[0] = lines[0].removeprefix(b"\xef\xbb\xbf")
            yield from enumerate(lines, number + 1)
            number += len(lines)
    except BadData as error:
        raise BadPlace(f"line {number + 1}", str(error)) from None


class Gathered:
    """Consecutive lines on their way to being one record."""

    def __init__(self, request: Request) -> None:
        self._limits = request.options.limits
        self.lines: list[bytes] = []
        self._first = self._size = 0

    def add(self, number: int, line: bytes) -> None:
        self._first, self._size = (self._first, self._size + len(line)) if self.lines else (number, len(line))
        if self._size > self._limits.record_bytes:
            raise BadPlace(f"line {self._first}", too_large(self._limits))
        self.lines.append(line)

    def take(self, decode: Callable[[bytes], object]) -> Chunk:
        data, first, self.lines = b"".join(self.lines), self._first, []
        return Chunk([data] if data.strip() else [], decode, lambda _: f"line {first}")


def read_paragraphs(content: Content, request: Request) -> Iterator[Chunk]:
    decode, paragraph = text_decoder(request.options, "\r\n"), Gathered(request)
    for number, line in numbered_lines(content, request):
        if line.strip():
            paragraph.add(number, line)
        elif paragraph.lines:
            yield paragraph.take(decode)
    yield paragraph.take(decode)
