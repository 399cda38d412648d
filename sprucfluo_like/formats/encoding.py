"""Text in any encoding as UTF-8."""

import codecs
from collections.abc import Iterator

from ..storage.content import Content, peek
from ..storage.decompress import BadData

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def not_utf8(error: UnicodeDecodeError) -> BadData:
    found = bytes(error.object[error.start : error.end])
    return BadData(f"not UTF-8 ({found!r} at byte {error.start}); pass encoding= if the file has another")


def _recoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", True).encode()
    except UnicodeError as error:
        raise BadData(f"not valid {encoding}: {error}") from None


def to_utf8(content: Content, encoding: str | None) -> None:
    """Recodes the content in place, going by its byte-order mark or else `encoding`."""
    encoding = next((name for mark, name in _BOMS if content.head.startswith(mark)), encoding)
    if encoding and codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        content.head, content.chunks = peek(_recoded(content.chunks, encoding), len(content.head))
        content.file = None
