import json
import random
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from itertools import islice

import fsspec
import pytest
from torch.utils.data import DataLoader

import sprucfluo_like as sf

from ..support.data import COMPRESS, jsonl, noise
from ..support.formats import parquet
from ..support.streams import assert_resumes, lane

TEXTS = noise(random.Random(0), 3000)


@pytest.fixture(params=["s3", "gs"])
def bucket(request, tmp_path):
    options = request.getfixturevalue("s3" if request.param == "s3" else "gcs")
    anonymous = {} if request.param == "s3" else {"token": "anon"}
    filesystem = fsspec.filesystem(request.param, skip_instance_cache=True, **options, **anonymous)
    return f"{request.param}://bkt/{tmp_path.name}", options, filesystem


def test_a_bucket_gives_the_stream_of_a_disk(bucket, tmp_path):
    url, options, filesystem = bucket
    files = {
        "0.jsonl.zst": COMPRESS[".zst"](jsonl(TEXTS[:1000])),
        "1.jsonl": jsonl(TEXTS[1000:2000]),
        "2.parquet": parquet(TEXTS[2000:], 300),
    }
    for name, data in files.items():
        filesystem.pipe(f"{url}/{name}", data)
        (tmp_path / name).write_bytes(data)
    for paths in (url, f"{url}/*", [f"{url.replace('gs:', 'gcs:')}/{name}" for name in files]):
        assert list(sf.load_corpus(paths, extra_fsspec_args=options)) == TEXTS
    pipe = sf.load_corpus(url, extra_fsspec_args=options)
    assert assert_resumes(pipe, 1, 2, limit=2000, every=900) == lane(sf.load_corpus(tmp_path), 1, 2)
    assert sorted(x for batch in DataLoader(pipe, 500, num_workers=2) for x in batch) == sorted(TEXTS)
    next(iterator := iter(pipe))
    assert list(sf.load_corpus(tmp_path).resume(iterator.state_dict())) == TEXTS[1:]
    assert "hunter2" not in json.dumps(iterator.state_dict()) + repr(pipe)
    with pytest.raises(sf.DataError, match=f"{url}/absent.jsonl: no such file"):
        list(sf.load_corpus(f"{url}/absent.jsonl", extra_fsspec_args=options, on_error="skip"))


def test_an_object_that_changes_is_an_error(bucket, small_blocks):
    url, options, filesystem = bucket
    filesystem.pipe(f"{url}/a.jsonl", jsonl(TEXTS))
    pipe = sf.load_corpus(f"{url}/a.jsonl", extra_fsspec_args=options, on_error="skip")
    next(iterator := iter(pipe))
    state = iterator.state_dict()
    filesystem.pipe(f"{url}/a.jsonl", jsonl([*TEXTS[:-1], TEXTS[-1][::-1]]))
    with pytest.raises(sf.DataError, match="changed while the run"):
        list(iterator)
    with pytest.raises(sf.StateError, match="changed since the state"):
        pipe.resume(state)


@contextmanager
def proxy(target, budgets):
    """Forwards to a server, and cuts each connection after its budget of reply bytes."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as upstream, suppress(OSError):
                threading.Thread(target=self.forward, args=(upstream,), daemon=True).start()
                left = next(budgets, 10**9)
                while left > 0 and (data := upstream.recv(2**16)):
                    self.request.sendall(data[:left])
                    left -= len(data)
                self.request.shutdown(socket.SHUT_RDWR)

        def forward(self, upstream):
            with suppress(OSError):
                while data := self.request.recv(2**16):
                    requests.append(data)
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


def test_dropped_connections(bucket):
    url, options, filesystem = bucket
    filesystem.pipe(f"{url}/a.jsonl", jsonl(TEXTS))
    with proxy(options["endpoint_url"], iter([30_000] * 6)) as (address, requests):
        options = {**options, "endpoint_url": address}
        assert (
            list(sf.load_corpus(f"{url}/a.jsonl", extra_fsspec_args=options, network=sf.Network(backoff=0.01))) == TEXTS
        )
    assert sum(b"bytes=" in request for request in requests) > 2


def test_many_named_files_are_looked_up_by_listing(s3):
    filesystem = fsspec.filesystem("s3", **s3)
    filesystem.pipe({f"bkt/many/{number:02d}.jsonl": jsonl([str(number)]) for number in range(40)})
    with proxy(s3["endpoint_url"], iter(())) as (address, requests):
        pipe = sf.load_corpus("s3://bkt/many/{00..39}.jsonl", extra_fsspec_args={**s3, "endpoint_url": address})
        assert list(islice(pipe.iterate(0, 40), 5)) == ["0"]
    assert len(requests) < 10


def test_the_metadata_service_is_asked_only_on_request(s3, server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)  # A stand-in on loopback.
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    for asked in (False, True):
        options = {"endpoint_url": s3["endpoint_url"], "instance_credentials": asked}
        with pytest.raises(sf.DataError, match=r"credentials.*instance_credentials"):
            list(sf.load_corpus("s3://bkt/a.jsonl", extra_fsspec_args=options))
        assert bool(server.requests) == asked
