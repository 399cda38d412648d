"""The conventions of a tokenized sample, which stages on several levels must agree on."""

from collections.abc import Mapping
from typing import Any

IGNORED = -100  # The label that torch's cross-entropy leaves out.

# Fields that a consumer can ask for through `Run.extras`.
SOURCE = "_source"
POSITIONS = "position_ids"


def token_count(item: Any) -> int | None:
    """The length of a tokenized sample, or None for any other item."""
    data = getattr(item, "data", item)  # A BatchEncoding's own lookups are several times slower.
    ids = data.get("input_ids") if type(data) is dict or isinstance(data, Mapping) else None
    return None if ids is None else len(ids)
