"""The layouts of WikiText and LAMBADA, and undoing their tokenization."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

from ..storage.content import Content
from ..storage.decompress import BadData
from .base import Chunk, Request
from .fields import field
from .jsonl import read_jsonl
from .text import Gathered, decode_text, numbered_lines, read_text, read_text_lines

_TITLE = re.compile(rb"\s*= [^=].* =\s*")
_STRAIGHT_QUOTES = str.maketrans("“”‘’", "\"\"''")

Rules = tuple[tuple[re.Pattern[str], str], ...]


def _rules(*pairs: tuple[str, str]) -> Rules:
    return tuple((re.compile(pattern, re.MULTILINE), replacement) for pattern, replacement in pairs)


_PUNCTUATION = _rules(
    (r" (?=(?:[,;:!?%]|\.+)(?: |$))", ""),
    (r"(?<=[(\[{$£]) | (?=[)\]}])", ""),
    (r" (?=(?:n't|'(?:s|re|ve|ll|d|m|t))\b)", ""),
)
_WIKITEXT = (
    *_rules((r" @([-,.])@ ", r"\1"), (r"(?<==) (?==)", ""), (r" ° ", "°"), (r"(?<=s) '(?= )", "'")),
    *_PUNCTUATION,
    *_rules((r'" ([^"\n]*) "', r'"\1"'), (r"^ +| +$", "")),
)
_LAMBADA = (*_PUNCTUATION, *_rules((r"`` ?| ?''", '"'), (r"^ +| +$", "")))


def _detokenized(text: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text.strip()


def read_wikitext(content: Content, request: Request, detokenize: bool) -> Iterator[Chunk]:
    """An article starts at " = Title = " between blank lines. Without them, such a line is a formula."""

    def decode(data: bytes) -> dict[str, str]:
        return {"text": _detokenized(decode_text(data), _WIKITEXT) if detokenize else decode_text(data)}

    article, before = Gathered(request), b""
    for (number, line), (_, after) in pairwise(chain(numbered_lines(content, request), [(0, b"")])):
        if not before.strip() and not after.strip() and _TITLE.fullmatch(line):
            yield article.take(decode)
        article.add(number, before := line)
    yield article.take(decode)


def read_lambada(content: Content, request: Request, novels: bool, detokenize: bool, target: bool) -> Iterator[Chunk]:
    """Tokenized passages, one to a line; OpenAI's JSON Lines of the same passages; or whole novels."""
    is_json = content.head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")

    def finish(decode: Callable[[Any], Any], raw: Any) -> dict[str, str]:
        text = field(decode(raw), "text")
        if not isinstance(text, str):
            raise BadData("'text' is not a string")
        if detokenize:
            text = text.translate(_STRAIGHT_QUOTES).strip() if is_json else _detokenized(text, _LAMBADA)
        if not target:
            return {"text": text}
        parts = re.fullmatch(r"(.*\S)(\s+\S+)", text.rstrip(), re.DOTALL)
        if not parts:
            raise BadData("the passage has no word before its last")
        return {"context": parts[1], "target": parts[2]}

    for chunk in (read_jsonl if is_json else read_text if novels else read_text_lines)(content, request):
        yield chunk._replace(decode=lambda raw, decode=chunk.decode: finish(decode, raw))  # type: ignore[misc]
