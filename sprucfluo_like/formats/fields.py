"""From a decoded record to what a source yields."""

from collections.abc import Callable
from typing import Any

from ..storage.decompress import BadData
from .base import ReadOptions
from .text import decode_text

_JSON_NAMES = {type(None): "null", bool: "a boolean", int: "a number", float: "a number", str: "a string"}


def _kind(value: Any) -> str:
    return _JSON_NAMES.get(type(value), "an object" if isinstance(value, dict) else f"a {type(value).__name__}")


def _record(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise BadData(f"the record is {_kind(record)}, not an object")
    return record


def field(record: Any, key: str) -> Any:
    """The field `key`. Where there is none by that very name, dots lead into nested objects."""
    value, rest, passed = _record(record), key, ""
    while rest not in value:
        name, _, rest = rest.partition(".")
        if not rest or not isinstance(value.get(name), dict):
            found = ", ".join(repr(f"{passed}{name}") for name in list(value)[:30]) or "none"
            raise BadData(f"no key {key!r}; the keys are: {found:.600}")
        value, passed = value[name], f"{passed}{name}."
    return value[rest]


def extractor(options: ReadOptions) -> Callable[[Any], Any]:
    """Gives a record's text, its chosen columns or all of it. Raises BadData."""
    key, columns = options.text_key, options.columns
    if key is None:
        return _record if columns is None else lambda record: {name: field(record, name) for name in columns}

    def text(record: Any) -> str:
        value = record.get(key) if type(record) is dict else None
        if type(value) is not str and isinstance(value := field(record, key), bytes):
            value = decode_text(value)  # Older Parquet writers mark strings as binary.
        if not isinstance(value, str):
            raise BadData(f"{key!r} is {_kind(value)}, not a string")
        return value

    return text
