"""The third step: which rows of which files go to which split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import DataError
from ..core.randomness import permutation
from .job import SPLITS, Input, Job
from .tokens import count_rows, read_rows

_BLOCK_BYTES = 2**23


def even_shares(quota: int, room: list[int]) -> list[int]:
    """Equal shares that sum to `quota`. A file that has too little gives all, and the others make up for it."""
    shares = [0] * len(room)
    for done, file in enumerate(sorted(range(len(room)), key=room.__getitem__)):
        shares[file] = min(room[file], quota // (len(room) - done))
        quota -= shares[file]
    return shares


@dataclass(frozen=True)
class Draw:
    """Places `start` to `stop` of one file's shuffled rows."""

    file: Input
    rows: int
    start: int
    stop: int


@dataclass(frozen=True)
class Plan:
    draws: dict[str, list[Draw]]  # By split.
    note: str | None


def plan_domain(job: Job, domain: str) -> Plan:
    """Raises DataError if the domain's files can't fill its quotas."""
    quotas, listed = job.quotas(domain), job.domains[domain]
    order = [listed[number] for number in permutation(len(listed), "prepare files", job.sampling.seed, domain)]
    rows = {file: count for file in order if (count := count_rows(job, file))}
    files, wanted, training, note = list(rows), quotas["eval"], quotas["for_prune"] + quotas["for_ft"], None

    def enough(candidates: list[Input], least: int) -> list[Input]:
        have = np.cumsum([0, *(rows[file] for file in candidates)])
        return candidates[: max(least, int(have.searchsorted(wanted)))]

    def size(part: list[Input]) -> int:
        return sum(rows[file] for file in part)

    # Half of the files are held out, but none that would give no row. The budgets have no say in it,
    # so that runs with different budgets share their eval set, unless that would end in an error.
    held = enough(files, min(len(files) // 2, wanted))
    if size(files) - size(held) < training:
        by_size = sorted(files, key=rows.__getitem__)
        options = [enough(by_size, 0), *([file] for file in by_size if rows[file] >= wanted)]
        held = min([held, *options], key=size)
        note = f"{domain}: to fill the training quotas, eval comes from the smallest files, not from random ones"
    if size(held) < wanted or size(files) - size(held) < training:
        raise DataError(
            f"{job.source}/{domain}: the data can't fill the quotas of {wanted:,} eval and {training:,} training rows: "
            f"its {len(listed)} files have {size(files):,} rows of {job.tokenizing.seq_len:,} tokens, and eval's files "
            f"take {size(held):,} of them. Lower the budgets or this domain's ratio; the tokens are kept"
        )
    draws, used, is_held = {}, dict.fromkeys(files, 0), set(held)
    for split in SPLITS:
        part = [file for file in files if (file in is_held) == (split == "eval")]
        shares = even_shares(quotas[split], [rows[file] - used[file] for file in part])
        draws[split] = [Draw(f, rows[f], used[f], used[f] + n) for f, n in zip(part, shares, strict=True) if n]
        used.update({draw.file: draw.stop for draw in draws[split]})
    return Plan(draws, note)


def columns(job: Job) -> dict[str, str]:
    """`bytes` of uint16 is what LLM-Shearing reads. Wider tokens name their dtype, so that none is misread."""
    return {"tokens": "bytes" if job.tokenizing.dtype == "<u2" else "ndarray:uint32", "set": "str"}


def drawn_rows(job: Job, domain: str, split: str, draws: list[Draw]) -> Iterator[dict[str, Any]]:
    """The rows in a random order, so that any stretch of the dataset holds its files in proportion."""
    seed, dtype, as_bytes = job.sampling.seed, np.dtype(job.tokenizing.dtype), columns(job)["tokens"] == "bytes"
    chosen = [np.array(permutation(d.rows, "prepare rows", seed, d.file.name)[d.start : d.stop]) for d in draws]
    numbers = np.concatenate([np.empty(0, np.int64), *chosen])
    files = np.repeat(np.arange(len(draws)), np.array([len(part) for part in chosen], np.int64))
    order = np.array(permutation(len(numbers), "prepare order", seed, domain, split))
    step = max(_BLOCK_BYTES // (job.tokenizing.seq_len * dtype.itemsize), 1)
    for block in (order[start : start + step] for start in range(0, len(order), step)):
        found: dict[int, bytes] = {}
        ordered = block[np.lexsort((numbers[block], files[block]))]  # Each file is opened once, and read forwards.
        for part in np.split(ordered, np.flatnonzero(np.diff(files[ordered])) + 1):
            path = job.tokens(draws[files[part[0]]].file)
            found.update(zip(part.tolist(), read_rows(job, path, numbers[part].tolist()), strict=True))
        for row in map(found.pop, block.tolist()):
            yield {"tokens": row if as_bytes else np.frombuffer(row, dtype), "set": domain}
    job.check_current()
