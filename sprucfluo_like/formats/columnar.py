"""Parquet and Arrow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..storage.content import ChunkReader, Content
from ..storage.decompress import BadData
from .base import Chunk, ReadOptions, Request, numbered, random_access, too_large, unchanged

_BATCH_BYTES, _BATCH_ROWS = 2**20, 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        raise BadData(f"the {kind} data is damaged or cut short: {error}") from None


def _columns(names: list[str], options: ReadOptions) -> list[str] | None:
    """The top-level columns that hold the wanted fields."""
    if options.text_key is None and options.columns is None:
        return None
    wanted = []
    for key in options.columns or filter(None, [options.text_key]):
        name = key if key in names else key.partition(".")[0]
        if name not in names:
            raise BadData(f"no key {key!r}; the keys are: {', '.join(map(repr, names))}")
        wanted.append(name)
    return list(dict.fromkeys(wanted))


def _chunk(batch: Any, request: Request, first_row: int, unit: int | None) -> Chunk:
    limits = request.options.limits
    if batch.nbytes > limits.record_bytes and any(
        batch.slice(row, 1).nbytes > limits.record_bytes for row in range(len(batch))
    ):
        raise BadData(too_large(limits))
    decode = _with_sparse_structs if request.options.sparse_structs else unchanged
    return Chunk(batch.to_pylist(), decode, numbered("row", first_row + 1), unit)


def _with_sparse_structs(row: dict[str, Any]) -> dict[str, Any]:
    def sparse(value: Any) -> Any:
        if type(value) is dict:
            return {key: sparse(member) for key, member in value.items() if member is not None}
        return list(map(sparse, value)) if type(value) is list else value

    return {name: sparse(value) for name, value in row.items()}


def read_parquet(content: Content, request: Request) -> Iterator[Chunk]:
    """Lanes get ranges of rows, and read only the row groups and columns that those need."""
    from pyarrow.parquet import ParquetFile

    with _reading("Parquet"):
        file = ParquetFile(
            random_access(content, request), buffer_size=2**18, pre_buffer=False, page_checksum_verification=True
        )
        columns, metadata = _columns(file.schema_arrow.names, request.options), file.metadata
        paths = [file.schema.column(index).path for index in range(len(file.schema))]
        leaves = [i for i, path in enumerate(paths) if columns is None or {path, path.partition(".")[0]} & {*columns}]
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        if sum(group.num_rows for group in groups) != metadata.num_rows:
            raise ValueError("its row counts disagree")
        (start, stop), row = request.span(metadata.num_rows), 0
        for number, group in enumerate(groups):
            end = row + group.num_rows
            if max(start, row) < min(stop, end):
                size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _BATCH_ROWS)
                for batch in file.iter_batches(size, [number], columns, use_threads=False):
                    # Only now: pyarrow aborts the process if asked about a column whose metadata is damaged.
                    if row == end - group.num_rows and len(leaves) == 1 and content.file is not None:
                        _fetch_ahead(content.file, group, leaves[0], stop - row)
                    first = max(start, row)
                    if first < row + len(batch):
                        yield _chunk(batch.slice(first - row, stop - first), request, first, first)
                    row += len(batch)
                    if row >= stop:
                        return
                if row != end:
                    raise ValueError("a row group lacks rows")
            row = end


def _fetch_ahead(file: Any, group: Any, leaf: int, rows: int) -> None:
    """To the column's end in this row group; or on through later ones, if it is most of each."""
    column = group.column(leaf)
    start, size = column.dictionary_page_offset or column.data_page_offset, column.total_compressed_size
    is_most = column.total_uncompressed_size > 0.8 * group.total_byte_size
    file.expect(max(start, file.tell()), start + (max(size, size * rows // group.num_rows) if is_most else size))


def read_arrow(content: Content, request: Request) -> Iterator[Chunk]:
    """The file form, which lanes share by record batch, or the stream form that `datasets` writes."""
    import pyarrow.ipc

    with _reading("Arrow"):
        if content.head.startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(random_access(content, request))
            count = file.num_record_batches
            numbers = range(*request.span(count)) if request.is_worth_cutting(count) else range(count)
            for number in numbers:
                for chunk in _slices(file.get_batch(number), request, 0, number if request.is_cut else None):
                    yield chunk._replace(place=lambda i, c=chunk, n=number: f"batch {n + 1}, {c.place(i)}")  # type: ignore[misc]
            return
        tail, row = bytearray(), 0

        def watched() -> Iterator[bytes]:
            for chunk in content.chunks:
                tail[:] = (tail + chunk[-8:])[-8:]
                yield chunk

        stream = io.BufferedReader(ChunkReader(watched()))
        for batch in pyarrow.ipc.open_stream(stream):
            yield from _slices(batch, request, row, None)
            row += len(batch)
        if stream.read(1) or tail != _END_OF_STREAM:  # pyarrow takes a cut between batches for the end.
            raise ValueError("its end marker is missing or misplaced")


def _slices(batch: Any, request: Request, first_row: int, unit: int | None) -> Iterator[Chunk]:
    batch.validate(full=True)  # A damaged offset would otherwise be followed into other memory.
    columns = _columns(batch.schema.names, request.options)
    batch = batch if columns is None else batch.select(columns)
    for row in range(0, len(batch), _BATCH_ROWS):
        yield _chunk(batch.slice(row, _BATCH_ROWS), request, first_row + row, None if row else unit)
