"""Telling a file's format from its content, and from its name where the content can't say."""

import codecs
import re

from ..storage.content import Content
from ..storage.decompress import BadData
from .tar import is_tar

SUFFIXES = {
    **dict.fromkeys(["jsonl", "ndjson", "jl"], "jsonl"),
    **dict.fromkeys(["txt", "text", "md", "rst"], "text"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather"], "arrow"),
    **{name: name for name in ("json", "csv", "tsv", "tar", "zip")},
}
BINARY = ("parquet", "arrow", "tar", "webdataset", "zip")

_WEB_PAGE = re.compile(rb"(<!--.*?-->\s*)*<(!doctype\s+html|html|head|body|\?xml|error>)", re.IGNORECASE | re.DOTALL)


def claimed_format(content: Content) -> str | None:
    return SUFFIXES.get(content.name.rpartition(".")[2].lower())


def binary_format(content: Content) -> str | None:
    head = content.head
    if head.startswith(b"PAR1") and head[4:5] in (b"\x15", b""):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if is_tar(head) else None


def refuse_impostors(content: Content, may_be_markup: bool) -> None:
    """What a failed download leaves under a shard's name."""
    start = content.head.removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadData("this is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
    if _WEB_PAGE.match(start) and not may_be_markup:
        raise BadData(f"this is a web page, not the data (pass format='text' if it is meant): {start[:80]!r}")


def text_format(content: Content) -> str:
    """For content that is in no binary format, and has been recoded as UTF-8."""
    claimed, start = claimed_format(content), content.head.removeprefix(codecs.BOM_UTF8).lstrip()
    if re.match(rb'\[\s*\{\s*"', start) or (claimed in ("json", "jsonl") and re.fullmatch(rb"\[\s*\]\s*", start)):
        return "json"
    if re.match(rb'\{\s*"(\\.|[^"\\])*"\s*:', start):
        return "json" if re.match(rb"\{[ \t]*[\r\n]", start) else "jsonl"
    if claimed in BINARY:
        return claimed  # Its reader will say what is wrong.
    if claimed is None and start:
        raise BadData(f"the format can't be told from the name or from {start[:40]!r}; pass format=")
    if claimed in ("text", "csv", "tsv") and content.head.count(0) > 1 + len(content.head) // 100:
        raise BadData(f"this is binary data or UTF-16 without a mark, not text: {content.head[:20]!r}")
    return "jsonl" if claimed is None or (claimed == "json" and not start.startswith(b"[")) else claimed
