"""Settings that users pass to sources."""

from dataclasses import dataclass, fields

from ..core.errors import check_int


@dataclass(frozen=True)
class Limits:
    """Sizes past which input is refused instead of filling the memory."""

    record_bytes: int = 512 * 2**20
    json_depth: int = 1024
    archive_depth: int = 4
    paths: int = 1_000_000  # From one brace pattern.

    def __post_init__(self) -> None:
        for field in fields(self):
            check_int(field.name, getattr(self, field.name), 1)


@dataclass(frozen=True)
class Network:
    """How patient to be with a remote store.

    A request is given up after `timeout` seconds without progress, and tried again after `backoff`
    seconds, doubling up to 30. `retries` failures in a row without progress are allowed. Turn
    `check_versions` off for a server whose ETags differ for the same content.
    """

    timeout: float = 60.0
    retries: int = 8
    backoff: float = 0.5
    check_versions: bool = True

    def __post_init__(self) -> None:
        check_int("retries", self.retries, 0)
        if not (self.timeout > 0 and self.backoff >= 0):
            raise ValueError(f"timeout must be positive and backoff not negative, got {self}")
