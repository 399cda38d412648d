"""Which network failures pass, and trying again after them."""

import asyncio
import errno
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ..core.context import logger
from ..core.errors import DataError
from .files import AccessError
from .options import Network
from .paths import redact

T = TypeVar("T")
_LONGEST_WAIT = 30.0
_PASSING_LIBRARIES = ("aiohttp", "requests", "httpx", "httpx2", "urllib3")
_PASSING_BOTOCORE = ("ConnectionError", "HTTPClientError", "IncompleteReadError")


class MissingError(AccessError):
    """The store says that there is no such file."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs, botocore or the hub's client."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", None)
            status = status or getattr(cause, "__dict__", {}).get("code")
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _may_pass(error: BaseException) -> bool:
    if (status := _status(error)) is not None:
        return status in (408, 429) or status >= 500
    if any(isinstance(cause, (ssl.SSLCertVerificationError, ValueError)) for cause in _causes(error)):
        return False
    if isinstance(error, (ConnectionError, TimeoutError, asyncio.TimeoutError, EOFError)):
        return True
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBUSY, errno.ENETUNREACH, errno.EHOSTUNREACH):
        return True
    return any(
        kind.__module__.partition(".")[0] in _PASSING_LIBRARIES
        or (kind.__module__ == "botocore.exceptions" and kind.__name__ in _PASSING_BOTOCORE)
        for kind in type(error).__mro__
    )


def _describe(error: BaseException) -> str:
    status = _status(error)
    if status and type(error).__module__.startswith("aiohttp"):  # Its text would hold the URL's query.
        return f"HTTP {status} {getattr(error, 'message', '')}"
    text = redact(f"{type(error).__name__}: {error}".removesuffix(": "))
    if type(error).__name__ == "NoCredentialsError" or "Anonymous caller" in text:
        text += "; to use this machine's cloud identity, pass extra_fsspec_args={'instance_credentials': True}"
    return text


async def retrying(
    attempt: Callable[[], Awaitable[T]], location: str, network: Network, progress: Callable[[], int] = int
) -> T:
    """Awaits `attempt()` until it works. The count of failures starts anew whenever `progress()` moves."""
    failures = 0
    while True:
        before = progress()
        try:
            return await attempt()
        except DataError:
            raise
        except Exception as error:
            # Errors are raised outside this block: one that was chained would show its credentials.
            cause, passing = _describe(error), _may_pass(error)
            missing = isinstance(error, FileNotFoundError) or _status(error) == 404
            wait = _retry_after(error)
        failures = failures + 1 if progress() == before else 1
        place = f"{location}, byte {progress():,}" if progress() else location
        if missing:
            raise MissingError(f"{location}: no such file ({cause})")
        if not passing:
            raise AccessError(f"{place}: {cause}")
        if failures > network.retries:
            raise AccessError(f"{place}: gave up after {failures} tries: {cause}")
        wait = max(wait, min(network.backoff * 2 ** (failures - 1), _LONGEST_WAIT))
        logger.warning("%s: %s; trying again in %.1f s", place, cause, wait)
        # Jitter keeps ranks from returning together. The global generator is the training script's.
        await asyncio.sleep(wait * (1 + random.SystemRandom().random() / 4))


def _retry_after(error: BaseException) -> float:
    value = str((getattr(error, "headers", None) or {}).get("Retry-After", ""))
    return min(float(value), 10 * _LONGEST_WAIT) if value.isdigit() else 0.0
