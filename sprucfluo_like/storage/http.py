"""HTTP and HTTPS.

fsspec supplies the options and the listing of index pages. Requests are made here, because its
file object can't go on from a byte, notice a new version, or tell a 503 from a missing file.
"""

import asyncio
import functools
import re
import urllib.request
from typing import Any

from ..core.context import Run
from .files import AccessError, Entry, changed
from .options import Network
from .paths import redact
from .remote import Reader, RemoteStore, finish, gather_in_order
from .retry import retrying


def _version(response: Any) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


def _total_size(response: Any) -> int | None:
    if response.status == 200:
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


class HttpStore(RemoteStore):
    def __init__(self, run: Run, network: Network, options: dict[str, Any]) -> None:
        from fsspec.implementations.http import HTTPFileSystem

        super().__init__(run, network)
        options = {**options, **options.get("http", {}), **options.get("https", {})}
        options = {key: value for key, value in options.items() if key not in ("http", "https")}
        has_proxy = bool(urllib.request.getproxies_environment().keys() & {"http", "https"})
        options["client_kwargs"] = {"trust_env": has_proxy, **options.get("client_kwargs", {})}
        self._new_filesystem = functools.partial(HTTPFileSystem, asynchronous=True, skip_instance_cache=True, **options)
        self._filesystem: Any = None
        self.first_seen: dict[str, tuple[int | None, str | None]] = {}  # Sizes and versions, by URL.
        self.takes_ranges = False  # Until a reply shows it.

    async def _connected(self) -> Any:
        if self._filesystem is None:
            self._filesystem = self._new_filesystem()
            self.cleanup.callback(self._disconnect)
        await self._filesystem.set_session()
        return self._filesystem

    def _disconnect(self) -> None:
        filesystem, self._filesystem = self._filesystem, None
        if filesystem._session is not None:
            finish(filesystem._session.close())

    async def request(self, method: str, url: str, byte_range: str | None = None) -> Any:
        import aiohttp

        filesystem = await self._connected()
        options = {"allow_redirects": True, **filesystem.kwargs, "auto_decompress": False}
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=self.network.timeout, sock_read=self.network.timeout)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if byte_range:
            options["headers"]["Range"] = f"bytes={byte_range}"
        response = await filesystem._session.request(method, filesystem.encode_url(url), **options)
        if response.status != 416:
            response.raise_for_status()
        self.takes_ranges |= response.status == 206 or response.headers.get("Accept-Ranges") == "bytes"
        return response

    async def _entry(self, url: str, sizes: bool) -> Entry | None:
        import aiohttp

        async def ask() -> Entry | None:
            try:
                response = await self.request("HEAD", url)
            except aiohttp.ClientResponseError as error:
                if error.status not in (400, 403, 405, 501):  # A signed URL is good for GET alone.
                    raise
                response = await self.request("GET", url, "0-0")
            if response.method == "HEAD" and response.content_length == 0:  # Some servers say so of any file.
                response.release()
                response = await self.request("GET", url, "0-0")
            async with response:
                if response.url.path.endswith("/"):
                    return None
                return Entry(self, url, redact(url), _total_size(response), _version(response))

        if url.endswith("/"):
            return None
        return await retrying(ask, redact(url), self.network) if sizes else Entry(self, url, redact(url))

    def lookup(self, urls: list[str], sizes: bool) -> list[Entry | None]:
        return self.traffic.wait(gather_in_order(functools.partial(self._entry, url, sizes) for url in urls))

    def _links(self, method: str, url: str) -> dict[str, Entry | None]:
        async def ask() -> list[str]:
            return await getattr(await self._connected(), method)(url)

        links = self.traffic.wait(retrying(ask, redact(url), self.network))
        # Index pages also link to themselves, sorted in other ways.
        links = sorted({link for link in links if not re.search(r"/\?[^/]*$", link)})
        return dict(zip(links, self.lookup(links, True), strict=True))

    def glob(self, pattern: str) -> dict[str, Entry | None]:
        return self._links("_glob", pattern)

    def walk(self, folder: str) -> dict[str, Entry]:
        folder = folder.rstrip("/") + "/"
        return {link.removeprefix(folder): entry for link, entry in self._links("_find", folder).items() if entry}

    def reader(self, entry: Entry) -> Reader:
        return HttpReader(entry, self, entry.path)


class HttpReader(Reader):
    def __init__(self, entry: Entry, store: HttpStore, url: str) -> None:
        super().__init__(entry, store.network)
        self._store, self._url = store, url
        # A server that ignores ranges sends the whole file. That reply is held and read in turns.
        self._whole: Any = None
        self._whole_at = 0
        self._turn = asyncio.Lock()

    @property
    def is_sequential(self) -> bool:
        return not self._store.takes_ranges

    async def _append(self, data: bytearray, start: int, stop: int) -> None:
        if not self._store.takes_ranges or self._whole is not None:
            async with self._turn:
                if not self._store.takes_ranges or self._whole is not None:
                    return await self._append_in_turn(data, start, stop)
        async with await self._get(start, stop) as response:
            await self._copy(response, 0 if response.status == 200 else start, data, start, stop)

    async def _append_in_turn(self, data: bytearray, start: int, stop: int) -> None:
        if self._whole is not None and self._whole_at > start:
            await self.close()
        response, offset = self._whole, self._whole_at
        self._whole = None
        if response is None:
            response = await self._get(start, stop)
            offset = 0 if response.status == 200 else start
        try:
            self._whole_at = await self._copy(response, offset, data, start, stop)
        except BaseException:
            response.close()
            raise
        if response.status == 200:
            self._whole = response
        else:
            response.release()

    async def _get(self, start: int, stop: int) -> Any:
        response = await self._store.request("GET", self._url, f"{start}-{stop - 1}")
        size, version = _total_size(response), _version(response) if response.status != 416 else None
        # A reply to a range past the end may come first, and tells no version.
        first_size, first_version = self._store.first_seen.get(self._url, (self.size, self.version))
        self.size, self.version = size if first_size is None else first_size, first_version or version
        self._store.first_seen[self._url] = self.size, self.version
        shrunk = response.status == 416 and start < (self.size or 0)
        replaced = self.network.check_versions and version not in (None, self.version)
        if size not in (None, self.size) or shrunk or replaced:
            response.close()
            raise changed(self.entry.location)
        if response.status == 206 and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            response.close()
            raise AccessError(f"{self.entry.location}: asked for byte {start:,}, and the server sent another range")
        return response

    async def _copy(self, response: Any, offset: int, data: bytearray, start: int, stop: int) -> int:
        """Reads a body that stands at `offset` up to `stop`, keeping what lies from `start` on."""
        while offset < stop and response.status != 416:
            part = await response.content.read(min(stop - offset, 2**20))
            if not part:
                if self.size is not None and offset < self.size:
                    raise ConnectionError("the reply ended early")
                break
            data += part[max(start - offset, 0) :]
            offset += len(part)
        return offset

    async def close(self) -> None:
        response, self._whole = self._whole, None
        if response is not None:
            response.close()
