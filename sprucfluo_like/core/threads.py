"""Work that runs beside the stream, on threads that a run's lanes share."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from .context import Run

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def beside(run: Run, job: str, fn: Callable[..., T], *args: Any) -> "Future[T]":
    """Runs `fn` on the run's one thread for that kind of job. It pays only if `fn` releases the GIL."""
    pools: dict[str, ThreadPoolExecutor] = run.shared("threads", dict)
    if job not in pools:
        pools[job] = ThreadPoolExecutor(1, f"sprucfluo-{job}")
        # Joining a thread can deadlock when the garbage collector is the one that closes the run.
        run.cleanup.callback(lambda: pools.pop(job).shutdown(wait=False, cancel_futures=True))
    return pools[job].submit(fn, *args)


def one_ahead(run: Run, job: str, items: Iterator[T]) -> Iterator[T]:
    """The same items and errors, each made while the one before is in use. None of them may be None."""
    future = beside(run, job, next, items, None)
    try:
        while (item := future.result()) is not None:
            future = beside(run, job, next, items, None)
            yield item
    finally:
        # The garbage collector may close this on the very thread that it would wait for.
        if not future.cancel() and not threading.current_thread().name.startswith(f"sprucfluo-{job}"):
            wait([future])  # Its file is about to be closed.
