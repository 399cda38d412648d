"""Path patterns as text: braces, names and redaction. Nothing here touches a store."""

import fnmatch
import math
import os
import re
from collections.abc import Iterable
from itertools import islice

from braceexpand import braceexpand

from ..core.errors import DataError
from .decompress import split_suffix

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!\d+/|:)\S*|[^/\s]*)@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?(?:(?!::)[^\s'\"])*")


def redact(text: str) -> str:
    """Removes what may be a credential from the URLs in a text: user names, passwords and queries."""
    if re.match(r"https?://", text):  # A whole URL, whose query may hold spaces and quotes.
        text = text.partition("?")[0]
    return _USER_INFO.sub("", _QUERY.sub(r"\1", text))


def is_local(path: str) -> bool:
    return "::" not in path and ("://" not in path or path.startswith(("file://", "local://")))


def expand_braces(paths: Paths, limit: int) -> list[str]:
    if isinstance(paths, (set, frozenset)):
        raise TypeError("a set's order changes between processes; pass sorted(paths)")
    expanded = []
    for path in [paths] if isinstance(paths, (str, bytes, os.PathLike)) else paths:
        if not isinstance(path, (str, os.PathLike)) or not path:
            raise TypeError(f"a path must be a non-empty str or a Path, not {path!r}")
        expanded += _expand(os.fspath(path), limit)
    if not expanded:
        raise DataError("the list of paths is empty")
    return expanded


def _expand(pattern: str, limit: int) -> list[str]:
    # braceexpand holds each range in memory before it yields anything, so they are measured first.
    sizes = [abs(int(last) - int(first)) // (int(step or 1) or 1) + 1 for first, last, step in _RANGE.findall(pattern)]
    if (sum(sizes) if "," in pattern else math.prod(sizes)) <= limit:
        try:
            paths = list(islice(braceexpand(pattern, escape=False), limit + 1))
        except ValueError:  # Unbalanced braces are part of a name.
            return [pattern]
        if len(paths) <= limit:
            return paths
    raise DataError(f"{redact(pattern)}: expands to more than {limit:,} paths; raise it with sf.Limits(paths=...)")


def relative_names(locations: list[str]) -> list[str]:
    """The names without the folder that they share, so that moving a corpus changes none."""
    names = [location.partition("::")[0].replace(os.sep, "/") for location in locations]
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (commonpath would mangle URLs)
    return [name[start:] for name in names]


_NOT_DATA = re.compile(
    r"(readme|license|licence|copying|notice|changelog)(\.(md|txt|rst))?|(md5|sha\d+)sums(\.txt)?"
    r"|dataset_infos?\.json|dataset_dict\.json|state\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(crc|md5|sha1|sha256|lock|tmp|part|incomplete)",
    re.IGNORECASE,
)


def is_stray(relative_name: str) -> bool:
    """Whether a file found in a folder or an archive is there for some purpose other than data."""
    parts = [part for part in relative_name.split("/") if part not in ("", ".", "..")]
    hidden = any(part.startswith(".") or part in ("_SUCCESS", "__MACOSX", "_temporary") for part in parts)
    marker = bool(parts) and re.fullmatch(r"_((common_)?metadata|(started|committed)_\w+)", parts[-1]) is not None
    return hidden or marker or (bool(parts) and _NOT_DATA.fullmatch(parts[-1]) is not None)


def matches(name: str, pattern: str | None) -> bool:
    """Whether the glob fits the name, or its end from any folder on."""
    return pattern is None or any(fnmatch.fnmatchcase(name, prefix + pattern) for prefix in ("", "*/"))


def may_match(name: str, pattern: str | None) -> bool:
    """Also true of what, by its name, may be an archive with a match inside."""
    stem, codec = split_suffix(name)
    is_archive = stem.lower().endswith((".tar", ".zip")) or (codec is not None and "." not in stem.rpartition("/")[2])
    return is_archive or matches(name, pattern) or matches(stem, pattern)
