"""The ranks that share a stream, and the little that they tell each other."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from ..core.context import process_rank
from ..core.errors import check_int


class Ranks:
    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        running = dist.is_available() and dist.is_initialized()
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        if group is not None:
            if dist.get_rank(group) < 0:
                raise ValueError("this process is not a member of the group")
            found = dist.get_rank(group), dist.get_world_size(group)
        else:
            found = process_rank() if running or rank is None else (0, 1)
        self.rank, self.size = found
        if rank is not None:
            self.rank, self.size = check_int("rank", rank, 0), check_int("world_size", world_size, 1)
        if self.rank >= self.size or (group is not None and (self.rank, self.size) != found):
            raise ValueError(f"rank {self.rank} of {self.size} doesn't fit the world or the group")
        self._group = group
        self.connected = running and self.size > 1 and (self.rank, self.size) == found

    @cached_property
    def _cpu_group(self) -> Any:
        """Talking on the CPU never waits for the GPU's queue."""
        if "gloo" in dist.get_backend_config(self._group):
            return self._group
        if self._group is None:
            return dist.new_group(backend="gloo")
        members = dist.get_process_group_ranks(self._group)
        return dist.new_group(members, backend="gloo", use_local_synchronization=True)

    def sum(self, values: list[int]) -> list[int]:
        total = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(total, group=self._cpu_group)
        return total.tolist()

    def gather(self, text: str) -> list[str]:
        """Every rank's text, on every rank. Sent as bytes: torch's own gather of objects unpickles."""
        if self.size == 1:
            return [text]
        if not self.connected:
            raise RuntimeError(
                f"rank {self.rank} of {self.size} has no process group to gather over. "
                "Save each rank's state_dict(), and load the list of them"
            )
        data = bytearray(text.encode("utf-8", "backslashreplace"))
        sizes = self.sum([len(data) if rank == self.rank else 0 for rank in range(self.size)])
        own = torch.frombuffer(data.ljust(max(sizes) + 1), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in sizes]
        dist.all_gather(parts, own, group=self._cpu_group)
        return [part.numpy()[:size].tobytes().decode() for part, size in zip(parts, sizes, strict=True)]
