"""`sprucfluo hash` and `sprucfluo diff`."""

import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from .recipes import UsageError, is_recipe, load_recipe

# (step, number in the step, digest). Without steps, the first is None and the second counts all samples.
Hash = tuple[int | None, int, str]

Key = Annotated[str, typer.Option(help="The field of each sample to hash.")]
Limit = Annotated[int | None, typer.Option(min=0, help="Stop after this many samples.")]
Steps = Annotated[int | None, typer.Option(min=0, help="Stop before this step.")]
StepSize = Annotated[int | None, typer.Option(min=1, help="Run a pipe as a Loader with this global batch size.")]
Lanes = Annotated[int | None, typer.Option(min=1, help="The Loader's lanes: those of the run to compare with.")]


@dataclass(frozen=True)
class _Choice:
    key: str
    limit: int | None
    steps: int | None
    step_size: int | None
    lanes: int | None


def _of_loader(loader: Any, key: str, steps: int | None) -> Iterator[Hash]:
    from ..training.hashing import hash_samples

    found: list[Hash] = []
    while loader.step < (steps or sys.maxsize):
        first = loader.step
        for _ in loader:
            info = loader.info
            found += zip([info.step] * len(info.samples), info.positions, hash_samples(info.samples, key), strict=True)
            if info.ends_step:
                yield from sorted(found)
                found.clear()
        if steps is None or loader.step == first:  # Only --steps leads on into further epochs.
            return


def _of_recipe(name: str, choice: _Choice, bounded: bool) -> Iterator[Hash]:
    from ..training.hashing import hash_sample
    from ..training.loader import Loader

    data = load_recipe(name)
    size, lanes = choice.step_size, choice.lanes
    if isinstance(data, Loader):
        size, lanes, data = size or data.global_batch_size, lanes or data.lanes, data.pipe
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise UsageError(f"{name} is a {type(data).__name__}, not a pipe, a Loader or a dataset")
    if getattr(data, "endless", False) and not bounded:
        raise UsageError(f"{name} is endless; give --limit or --steps")
    if size is None:
        if lanes or choice.steps is not None:
            raise UsageError("--lanes and --steps need --global-batch-size")
        return ((None, number, hash_sample(sample, choice.key)) for number, sample in enumerate(data))
    loader = Loader(data, global_batch_size=size, lanes=lanes, rank=0, world_size=1, collate_fn=len, prefetch=0)
    return _of_loader(loader, choice.key, choice.steps)


def _of_files(path: Path) -> Iterator[Hash]:
    """A hash file, or a folder of the ranks' logs. Steps that were run again after a crash may repeat."""
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    found: dict[tuple[Any, int], str] = {}
    for file in files:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                match = re.fullmatch(r"(?:(\d+)\s+(\d+)\s+)?([0-9a-f]{64})", line.strip().lower())
                if not match:
                    if line.strip():
                        raise UsageError(f"{file}, line {number}: expected a digest, or 'step sample digest'")
                    continue
                place = (int(match[1]), int(match[2])) if match[1] else (None, len(found))
                if found and (place[0] is None) != (next(iter(found))[0] is None):
                    raise UsageError(f"{file}, line {number}: some lines name their step and some don't")
                if found.setdefault(place, match[3]) != match[3]:
                    found[place] += f" and {match[3]}"
    if not found:
        raise UsageError(f"{path}: holds no digest")
    return ((step, number, found[step, number]) for step, number in sorted(found))


def _hashes(name: str, choice: _Choice, bounded: bool = False) -> Iterator[Hash]:
    if is_recipe(name):
        found = _of_recipe(name, choice, bounded or choice.limit is not None or choice.steps is not None)
    elif Path(name).exists():
        found = _of_files(Path(name))
    else:
        raise UsageError(f"{name}: neither a file nor a recipe (file.py:name or module:name)")
    if (steps := choice.steps) is not None:
        found = takewhile(lambda entry: (entry[0] or 0) < steps, found)
    return islice(found, choice.limit)


def hash_command(
    data: Annotated[str, typer.Argument(help="A recipe, as file.py:name or module:name.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write here, not to the terminal.")] = None,
    key: Key = "input_ids",
    limit: Limit = None,
    steps: Steps = None,
    global_batch_size: StepSize = None,
    lanes: Lanes = None,
) -> None:
    """Print each sample's SHA-256, after its step and number where there are steps."""
    from ..core.writing import replacing

    found = _hashes(data, _Choice(key, limit, steps, global_batch_size, lanes))
    with replacing(output) if output else nullcontext(sys.stdout.buffer) as file:
        for step, number, digest in found:
            file.write(f"{digest}\n".encode() if step is None else f"{step} {number} {digest}\n".encode())


def diff_command(
    first: Annotated[str, typer.Argument(help="A recipe, a hash file, or a folder of the ranks' hash logs.")],
    second: Annotated[str, typer.Argument(help="Another.")],
    key: Key = "input_ids",
    limit: Limit = None,
    steps: Steps = None,
    global_batch_size: StepSize = None,
    lanes: Lanes = None,
) -> None:
    """Find the first step and sample at which two streams differ. Exits with 1 if there is one."""
    choice, count = _Choice(key, limit, steps, global_batch_size, lanes), 0
    for count, (left, right) in enumerate(zip_longest(_hashes(first, choice), _hashes(second, choice)), 1):  # noqa: B007
        sides = [entry for entry in (left, right) if entry]
        places = {entry[:2] for entry in sides if entry[0] is not None} or {sides[0][:2]}
        if left and right and left[2] == right[2] and len(places) == 1:
            continue
        step, number = min(places)
        print(f"first difference at {'' if step is None else f'step {step}, '}sample {number}")
        for name, entry in ((first, left), (second, right)):
            present = entry and (entry[0] is None or entry[:2] == (step, number))
            print(f"  {name}: {entry[2] if entry and present else 'no sample'}")
        raise typer.Exit(1)
    print(f"the same {count:,} samples")
