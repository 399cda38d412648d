"""CSV and TSV with a header, as spreadsheets and pandas write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ..storage.content import Content
from ..storage.decompress import BadData
from .base import BadPlace, Chunk, Request, too_large
from .text import decode_text, numbered_lines

_HEADER_WITHIN = 10  # Lines. Titles and notes may stand above it.
_DELIMITERS = ",\t;|"


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.replace("\r", "").rstrip("\n")], delimiter=delimiter), [])]


def _find_header(lines: list[str], preferred: str, wanted: set[str]) -> tuple[int, str]:
    """The first line that names a wanted column, else the first with several names, else the first."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])  # Excel's own hint.
    delimiters = declared[1] if declared else preferred + _DELIMITERS
    rows = [
        (index, delimiter, cells)
        for index in range(bool(declared), len(lines))
        for delimiter in sorted(delimiters, key=lambda mark: -len(_cells(lines[index], mark)))
        if any(cells := _cells(lines[index], delimiter))
    ]
    start = int(bool(declared))
    named = (
        row for row in rows if wanted & {cell.casefold() for cell in row[2]} and _are_titles(lines[start : row[0]], row)
    )
    wide = (row for row in rows if any(row[2][1:]) and _are_titles(lines[start : row[0]], row, must_stand_apart=True))
    return next(chain(named, wide, rows), (len(lines), preferred))[:2]


def _are_titles(above: list[str], header: tuple[int, str, list[str]], must_stand_apart: bool = False) -> bool:
    """Whether lines can be passed over: comments, text with an empty row under it, or single cells over a table."""
    if any(line.count('"') % 2 for line in above):  # The supposed header lies inside a quoted cell.
        return False
    filled = [0 if line.startswith("#") else sum(map(bool, _cells(line, header[1]))) for line in above]
    if not any(filled):
        return True
    widest, width = max(filled), sum(map(bool, header[2]))
    return (filled[-1] == 0 and sum(map(bool, filled)) < 3) or (not must_stand_apart and widest == 1 < width)


def read_delimited(content: Content, request: Request, delimiter: str, quoted: bool = True) -> Iterator[Chunk]:
    options, size = request.options, 0
    csv.field_size_limit(max(csv.field_size_limit(), min(options.limits.record_bytes, 2**31 - 1)))
    wanted = {name.casefold(): name for name in options.columns or filter(None, [options.text_key])}

    def bounded(lines: Iterator[str]) -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > options.limits.record_bytes:
                raise csv.Error(too_large(options.limits))
            yield line

    lines = (line.decode(errors="surrogateescape") for _, line in numbered_lines(content, request))
    top = list(islice(lines, _HEADER_WITHIN))
    above, delimiter = _find_header(top, delimiter, set(wanted)) if top else (0, delimiter)
    header = next(csv.reader([top[above].rstrip()], delimiter=delimiter), []) if top[above:] else []
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)  # As typed: "id, text".
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(
        bounded(chain(top[above:], lines)), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=padded
    )
    names: list[str] = []

    def decode(cells: list[str]) -> dict[str, str]:
        if any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :]):
            raise BadData(f"the row has {len(cells)} cells and the header {len(names)}; is a {delimiter!r} unquoted?")
        for cell in cells:
            if not cell.isascii():
                decode_text(cell.encode(errors="surrogateescape"))
        pairs = enumerate(zip(names, cells, strict=False), 1)
        return {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell}

    line = above + 1
    try:
        for cells in rows:
            if not names:
                names = _names(cells, wanted)
            elif len(cells) == len(names) == 1 or (any(cells) if len(cells) > 1 else "".join(cells).strip()):
                yield Chunk([cells], decode, lambda _, line=line: f"line {line}")  # type: ignore[misc]
            line, size = above + rows.line_num + 1, 0
    except csv.Error as error:
        hint = "; if its quotes are plain text, pass format='unquoted-tsv'" if delimiter == "\t" and quoted else ""
        raise BadPlace(f"line {line}", f"not a well-formed table: {error}{hint}") from None


def _names(cells: list[str], wanted: dict[str, str]) -> list[str]:
    names = [decode_text(cell.encode(errors="surrogateescape")).strip() for cell in cells]
    missing = {folded: name for folded, name in wanted.items() if name not in names}
    names = [missing.get(name.casefold(), name) for name in names]  # "Text" will do for "text".
    for name, times in Counter(filter(None, names)).items():
        if times > 1 and (not wanted or name in wanted.values()):
            raise BadData(f"the header names the column {name!r} {times} times")
    return names
