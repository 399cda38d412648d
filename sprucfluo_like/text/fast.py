"""gigatoken, with a bound on its cache."""

import json
import threading
from collections.abc import Callable
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np
import psutil

from . import guard

# gigatoken remembers every distinct word and has no limit of its own, so it is rebuilt once it has
# grown by this much. Its size can't be asked for, and is inferred from the process's.
CACHE_BYTES = 256 * 2**20

_SEPARATOR = guard.SEPARATOR.encode()

Job = Callable[[], list[np.ndarray]]


class FastEngine:
    """Encodes UTF-8 without special tokens. Belongs to one process: a fork can inherit it locked.

    gigatoken's thread pool is never used: it hangs in a forked child, and ranks share their cores anyway.
    """

    def __init__(self, config: str) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._process = psutil.Process()
        self._build()

    def _build(self) -> None:
        import gigatoken

        self._tokenizer: Any = None  # Free the old cache first.
        self._tokenizer = gigatoken.Tokenizer.from_json(self._config)
        self._resident_at_build = self._resident()
        self._grown = 0

    def _resident(self) -> int:
        return self._process.memory_info().rss

    def job(self, texts: list[bytes], before: list[int], after: list[int]) -> Job:
        """A call, for any thread, that gives each text's ids between `before` and `after`, perhaps as views."""
        return partial(self._within_budget, partial(self._encode_each, texts, before, after))

    def _within_budget(self, encode: Job) -> list[np.ndarray]:
        with self._lock:
            old = self._resident()
            documents = encode()
            new = self._resident()
            # Either figure alone overstates: the first includes results, the second other threads' work.
            self._grown += max(new - old, 0)
            if min(self._grown, new - self._resident_at_build) > CACHE_BYTES:
                self._build()
        return documents

    def _encode_each(self, texts: list[bytes], before: list[int], after: list[int]) -> list[np.ndarray]:
        layout = self._tokenizer.encode_batch(texts, parallel=False).layout
        ids, head, tail = np.asarray(layout.content.data), np.array(before, np.uint32), np.array(after, np.uint32)
        return [np.concatenate((head, ids[start:stop], tail)) for start, stop in pairwise(layout.offsets.data.tolist())]


class JoiningEngine(FastEngine):
    """Encodes a batch as one text, with a token of its own wherever a special token belongs.

    That spares a copy of each document, and the import of `awkward`, which takes as long as building.
    It needs a byte-level tokenizer, which treats the text between two added tokens like a whole one.
    """

    def __init__(self, config: str, core: Any) -> None:
        self._mark = next(n for n in count(core.get_vocab_size(False)) if core.id_to_token(n) is None)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        token = json.dumps({"id": self._mark, "content": guard.SEPARATOR, "special": True, **flags})
        # Parsing the whole configuration to add to one list would cost as much as is saved.
        head, key, rest = config.partition('"added_tokens":[')
        super().__init__("".join((head, key, token, "" if rest.startswith("]") else ",", rest)))

    def job(self, texts: list[bytes], before: list[int], after: list[int]) -> Job:
        if not texts:
            return list
        # Joined here, where the texts are still in the processor's cache.
        head, tail = _SEPARATOR * len(before), _SEPARATOR * (len(after) or 1)
        parts = [tail + head] * (2 * len(texts) + 1)
        parts[0], parts[1::2], parts[-1] = head, texts, tail
        return partial(self._within_budget, partial(self._encode_joined, b"".join(parts), len(texts), before, after))

    def _encode_joined(self, text: bytes, documents: int, before: list[int], after: list[int]) -> list[np.ndarray]:
        from gigatoken import BytesSource

        (ids,), _ = self._tokenizer.encode_batch_padded(BytesSource(text), 0, parallel=False)
        marks = np.flatnonzero(ids == self._mark).reshape(documents, len(before) + (len(after) or 1))
        ids[marks[:, : len(before) + len(after)]] = before + after
        unused = 0 if after else 1
        return [ids[start : stop - unused] for start, stop in pairwise([0, *(marks[:, -1] + 1).tolist()])]
