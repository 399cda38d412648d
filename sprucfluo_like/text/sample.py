"""Making samples quickly."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


@functools.cache
def sample_maker() -> Callable[[dict[str, np.ndarray]], Any]:
    """A function that wraps a dict as a BatchEncoding, in a fifth of its constructor's time."""
    from transformers import BatchEncoding

    attributes = vars(BatchEncoding())

    def make(data: dict[str, np.ndarray]) -> Any:
        sample = object.__new__(BatchEncoding)
        sample.__dict__ = {**attributes, "data": data}
        return sample

    return make
