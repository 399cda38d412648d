"""The same documents in every format."""

import csv
import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from .data import COMPRESS, jsonl


def table(texts):
    return pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())})


def parquet(texts, rows=7, **options):
    pq.write_table(table(texts), file := io.BytesIO(), row_group_size=rows, **options)
    return file.getvalue()


def arrow(texts, writer=pa.ipc.new_file, rows=2):
    with writer(file := io.BytesIO(), table(texts).schema) as stream:
        stream.write_table(table(texts), max_chunksize=rows)
    return file.getvalue()


def delimited(texts, delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue().encode()


def tar(members, kind=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind) as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def pages(texts, folder="pages/"):
    return {f"{folder}{number}.txt": text.encode() for number, text in enumerate(texts)}


def webdataset(texts):
    return tar(
        {
            f"{n}.{field}": data
            for n, text in enumerate(texts)
            for field, data in [("json", b"{}"), ("txt", text.encode())]
        }
    )


def nested(texts):
    inner = {"a.tar.xz": COMPRESS[".xz"](tar(pages(texts[:3]))), "b.parquet": parquet(texts[3:5]), "README.md": b"no"}
    return tar({"inner.zip": zipped(inner), "rest.jsonl.gz": COMPRESS[".gz"](jsonl(texts[5:]))})


WRITERS = {
    "a.jsonl": jsonl,
    "array.json": lambda texts: json.dumps([{"text": t, "x": [1, {"]": ","}]} for t in texts], indent=1).encode(),
    "objects.json": lambda texts: "".join(
        json.dumps({"text": t}, indent=2, ensure_ascii=False) for t in texts
    ).encode(),
    "a.csv": delimited,
    "a.tsv": lambda texts: delimited(texts, "\t"),
    "a.parquet": parquet,
    "file.arrow": arrow,
    "stream.arrow": lambda texts: arrow(texts, pa.ipc.new_stream),
    "pax.tar": lambda texts: tar(pages(texts, "é" * 120 + "/")),
    "gnu.tar": lambda texts: tar(pages(texts, "x" * 120 + "/"), tarfile.GNU_FORMAT),
    "webdataset.tar": webdataset,
    "a.zip": lambda texts: zipped(pages(texts)),
    "nested.tar": nested,
}
