"""A real HTTP file server on loopback, with ranges, ETags, latency and faults on demand."""

import html
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FileServer(ThreadingHTTPServer):
    """`fault(method, path)` may return a status, or ("drop" or "stall", bytes to send first)."""

    request_queue_size = 256

    def __init__(self, root, ranges=True, sizes=True, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.ranges, self.sizes, self.latency = root, ranges, sizes, latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.token = None
        self.requests, self.sent = [], []
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on ranges that they no longer need."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((self.command, name, self.headers.get("Range")))
        time.sleep(server.latency)
        path, fault = server.root / name.lstrip("/"), server.fault(self.command, name)
        if server.token and self.headers.get("Authorization") != server.token:
            return self._reply(403)
        if isinstance(fault, int) or not path.exists():
            return self._reply(fault if isinstance(fault, int) else 404)
        if path.is_dir():
            if not name.endswith("/"):
                return self._reply(301, Location=name + "/")
            links = (html.escape(child.name + "/" * child.is_dir()) for child in path.iterdir())
            return self._reply(200, "".join(f'<a href="{x}">{x}</a>' for x in links).encode(), Content_Type="text/html")
        self._send_file(path, fault)

    do_HEAD = do_PUT = do_GET

    def _send_file(self, path, fault):
        server, status = self.server, path.stat()
        size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        start, stop, asked = 0, size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if server.ranges:
            headers["Accept_Ranges"] = "bytes"
        if partial := server.ranges and asked:
            start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
            if start >= size:
                return self._reply(416, Content_Range=f"bytes */{size}")
            headers["Content_Range"] = f"bytes {start}-{stop - 1}/{size}"
        if not server.sizes:
            self.close_connection, headers["Connection"] = True, "close"
        self._reply(206 if partial else 200, Content_Length=stop - start if server.sizes else None, **headers)
        if self.command == "GET":
            with path.open("rb") as file:
                file.seek(start)
                body = file.read(min(stop - start, fault[1]) if fault else stop - start)
            server.sent.append(len(body))
            self.wfile.write(body)
            if len(body) < stop - start:
                self.close_connection = True
                server.stopping.wait(2 if fault[0] == "stall" else 0.01)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
