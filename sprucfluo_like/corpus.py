"""Paths in, documents out."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from .core.errors import check_choice
from .core.pipe import Pipe
from .formats import registry
from .formats.base import ReadOptions
from .formats.source import FileSource
from .storage.decompress import MAGIC
from .storage.listing import Locations
from .storage.options import Limits, Network
from .storage.paths import Paths, expand_braces

__all__ = ["load_corpus", "load_records"]


def load_corpus(
    paths: Paths,
    shard_by_rank: bool = True,
    json_text_key: str = "text",
    extra_fsspec_args: Mapping[str, Any] | None = None,
    expand_globs: bool | None = None,
    **options: Any,
) -> Pipe:
    """Yields the text of each record. `json_text_key` may be nested, as "meta.body".

    The other arguments and `options` are those of `load_records`.
    """
    if not isinstance(json_text_key, str) or not json_text_key:
        raise TypeError(f"json_text_key must be the name of a field, not {json_text_key!r}")
    return _load(paths, shard_by_rank, extra_fsspec_args, expand_globs, text_key=json_text_key, **options)


def load_records(
    paths: Paths,
    shard_by_rank: bool = True,
    *,
    extra_fsspec_args: Mapping[str, Any] | None = None,
    expand_globs: bool | None = None,
    columns: Sequence[str] | None = None,
    **options: Any,
) -> Pipe:
    """Yields each record of the files as a dict. Nothing is opened until the pipe is read.

    Args:
        paths: One or a list of files, folders, globs or brace patterns; local, or any fsspec URL.
        shard_by_rank: False gives every rank all the records. DataLoader workers still share them.
        extra_fsspec_args: For the file system, such as credentials; also `compression` and
            `compression_opts`.
        expand_globs: False takes every path as the name of a file.
        columns: The fields to keep.

    Options:
        shuffle_files: A seed. The files are permuted before lanes get their shares, anew in each epoch.
        interleave: How many of its files a lane reads at once, a record from each in turn.
        balance: "size" gives lanes equal bytes. "count" takes all files as equal, and asks no sizes.
        on_error: "raise", or "skip" a bad record or the rest of a bad file, logged and counted.
        max_errors: How many of those a lane may skip in one pass.
        format: The format's name, where content and suffix don't tell.
        encoding: For text that is not UTF-8 and has no byte-order mark.
        limits: An `sf.Limits`.
        network: An `sf.Network`: timeouts and retries.
    """
    if isinstance(columns, str):
        raise TypeError(f"columns is a list of names, such as [{columns!r}]")
    kept = None if columns is None else tuple(columns)
    return _load(paths, shard_by_rank, extra_fsspec_args, expand_globs, columns=kept, **options)


def _load(
    paths: Paths,
    shard_by_rank: bool,
    fsspec_args: Mapping[str, Any] | None,
    expand_globs: bool | None,
    *,
    text_key: str | None = None,
    columns: tuple[str, ...] | None = None,
    format: str | None = None,
    encoding: str | None = None,
    limits: Limits = Limits(),
    network: Network = Network(),
    **source_options: Any,
) -> Pipe:
    if not (isinstance(limits, Limits) and isinstance(network, Network)):
        raise TypeError("limits must be an sf.Limits, and network an sf.Network")
    fsspec_args = dict(fsspec_args or {})
    compression = fsspec_args.pop("compression", "infer")
    options = ReadOptions(
        format=format,
        encoding=encoding and codecs.lookup(encoding).name,
        compression=compression and check_choice("compression", compression, ["infer", *MAGIC]),
        compression_opts=dict(fsspec_args.pop("compression_opts", None) or {}),
        limits=limits,
        text_key=text_key,
        columns=columns,
    )
    locations = Locations(tuple(expand_braces(paths, limits.paths)), fsspec_args, expand_globs, network)
    return FileSource(locations, options, registry.read, shard_by_rank=shard_by_rank, **source_options)
