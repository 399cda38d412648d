"""Tokenized samples to a batch of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..core.errors import DataError
from ..core.samples import IGNORED, POSITIONS, token_count
from .batch import Batch

_MODEL_FIELDS = ("input_ids", "attention_mask", "labels", POSITIONS)


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Pads samples into int64 tensors, and adds `labels`. Keeps the fields that have a number per token.

    Args:
        shift_labels: Each label is the next token, for a model that doesn't shift them itself.
        position_ids: Adds positions that restart at each document. The attention mask is then left
            out, since transformers separates packed documents only without one.
        cu_seqlens: Also adds `cu_seqlens`, the documents' bounds in the flattened batch, and `max_seqlen`.
    """

    shift_labels: bool = False
    position_ids: bool = False
    cu_seqlens: bool = False
    pad_id: int = 0

    @property
    def wants_positions(self) -> bool:
        return self.position_ids or self.cu_seqlens

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        return self.collate(samples, len(samples), 0)

    def collate(self, samples: Sequence[Mapping[str, Any]], rows: int, empty_width: int) -> Batch:
        """Fills up to `rows` with rows that have no label. Alone, they are `empty_width` long."""
        fields = [getattr(sample, "data", sample) for sample in samples]
        try:
            lengths = [len(sample["input_ids"]) for sample in fields]
        except (KeyError, TypeError, IndexError):
            raise DataError("a batch holds samples with 'input_ids' and samples without") from None
        width, keys = max(lengths, default=empty_width), set().union(*fields)

        def stack(key: str, padding: int, default: Callable[[int], Any]) -> np.ndarray:
            values = [sample[key] if key in sample else default(row) for row, sample in enumerate(fields)]
            return _stack(key, values, lengths, (rows, width), padding)

        ids = stack("input_ids", self.pad_id, lambda row: ())
        mask = stack("attention_mask", 0, lambda row: np.ones(lengths[row], np.int64))
        labels = stack("labels", IGNORED, lambda row: fields[row]["input_ids"]) if "labels" in keys else ids.copy()
        if np.count_nonzero(mask) < mask.size:
            labels[mask == 0] = IGNORED
            mask[len(fields) :] = 1  # A row that attends to nothing gives NaN in some kernels.
        if self.shift_labels:
            labels[:, :-1], labels[:, -1:] = labels[:, 1:], IGNORED
        arrays = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        for key in sorted(keys.difference(_MODEL_FIELDS)):
            if all(_is_per_token(sample[key], n) for sample, n in zip(fields, lengths, strict=True) if key in sample):
                arrays[key] = stack(key, 0, lambda row: np.zeros(lengths[row], np.int64))
        if self.wants_positions or POSITIONS in keys:
            arrays[POSITIONS] = positions = stack(POSITIONS, 0, lambda row: np.arange(lengths[row]))
            for row, length in enumerate(lengths + [0] * (rows - len(lengths))):
                positions[row, length:] = np.arange(width - length)  # Padding is a document of its own.
            del arrays["attention_mask"]
        batch = Batch({key: torch.from_numpy(array) for key, array in arrays.items()})
        if self.cu_seqlens:
            starts = positions == 0
            starts[:, :1] = True
            bounds = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
            batch.update(cu_seqlens=torch.from_numpy(bounds), max_seqlen=int(np.diff(bounds).max(initial=0)))
        return batch


def _is_per_token(value: Any, length: int) -> bool:
    array = np.asarray(value) if isinstance(value, (np.ndarray, torch.Tensor)) or _is_number_list(value) else None
    return array is not None and array.shape == (length,) and array.dtype.kind in "biuf"


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(member, (int, float)) for member in value)


def _stack(key: str, values: list[Any], lengths: list[int], shape: tuple[int, int], padding: int) -> np.ndarray:
    if list(map(len, values)) != lengths:
        raise DataError(f"a sample's {key!r} is not as long as its 'input_ids'")
    flat = np.concatenate(values) if values else np.empty(0, np.int64)
    is_float = flat.dtype.kind == "f" and key not in _MODEL_FIELDS
    flat = flat.astype(np.float32 if is_float else np.int64, copy=False)
    if flat.size == shape[0] * shape[1]:
        return flat.reshape(shape)
    array = np.full(shape, padding, flat.dtype)
    array[: len(lengths)][np.arange(shape[1]) < np.array(lengths, np.int64)[:, None]] = flat
    return array


class BatchMaker:
    """Turns one batch's samples into what the Loader hands out, and counts its labels."""

    def __init__(self, collate_fn: Callable[[list[Any]], Any] | None, collator: Collator, row_length: int | None):
        self.collator = collate_fn if isinstance(collate_fn, Collator) else collator
        self._custom = None if isinstance(collate_fn, Collator) else collate_fn
        self._row_length = row_length

    def __call__(self, samples: list[Any], rows: int, tokenized: bool) -> tuple[Any, int]:
        """`tokenized` says what to expect of a batch without samples."""
        collator, width = self.collator, self._row_length or 2
        tokenized = token_count(samples[0]) is not None if samples else tokenized
        if collator.wants_positions and self._row_length and not all(POSITIONS in sample for sample in samples):
            raise DataError(
                "a function in the recipe drops 'position_ids' from the rows, so documents can't be told apart"
            )
        batch: Any
        if self._custom is None and tokenized:
            batch = collator.collate(samples, rows, width)
        elif samples:
            batch = (self._custom or default_collate)(samples)
        elif self._custom is None:
            batch = []
        else:
            filler = collator.collate([], 1, width)
            batch = self._custom([{key: rows[0].numpy() for key, rows in filler.items()}] if tokenized else [])
        if not isinstance(batch, Mapping):
            return batch, 0
        return batch if type(batch) is Batch else Batch(batch), self.count_labels(batch) if samples else 0

    def count_labels(self, batch: Mapping[str, Any]) -> int:
        labels = batch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.ndim < 2:
            return 0
        # A model that shifts its labels never predicts a row's first one.
        return int(np.count_nonzero(labels.cpu().numpy()[..., 0 if self.collator.shift_labels else 1 :] != IGNORED))
