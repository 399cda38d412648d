"""gigatoken, with a bound on its cache."""

import threading
from typing import Any

import numpy as np
import psutil

# gigatoken remembers every distinct word and has no limit of its own, so it is rebuilt once it has
# grown by this much. Its size can't be asked for, and is inferred from the process's.
CACHE_BYTES = 256 * 2**20


class FastEngine:
    """Encodes without special tokens. Belongs to one process: a fork can inherit it locked."""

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

    def encode(self, texts: list[str] | list[bytes]) -> tuple[np.ndarray, list[int]]:
        """All ids end to end, and the bounds of each text's."""
        with self._lock:
            before = self._resident()
            # Its thread pool hangs in a forked child, and ranks share their machine's cores anyway.
            layout = self._tokenizer.encode_batch(texts, parallel=False).layout
            after = self._resident()
            # Either figure alone overstates: the first includes results, the second other threads' work.
            self._grown += max(after - before, 0)
            if min(self._grown, after - self._resident_at_build) > CACHE_BYTES:
                self._build()
        return np.asarray(layout.content.data), layout.offsets.data.tolist()
