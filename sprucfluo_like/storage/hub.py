"""hf:// paths: listed by the hub's client, and fetched over HTTP at one commit."""

import importlib
from dataclasses import replace
from typing import Any

from ..core.context import Run
from .files import Entry
from .filesystem import FileSystemStore
from .http import HttpReader, HttpStore
from .options import Network
from .remote import Reader


class HubStore(FileSystemStore):
    def __init__(self, run: Run, network: Network, url: str, options: dict[str, Any]) -> None:
        super().__init__(run, network, url, {"skip_instance_cache": True, **options})
        self._hub = importlib.import_module("huggingface_hub")
        headers = self._hub.utils.build_hf_headers(token=self.filesystem.token)
        # A commit pins the content, while the ETags of the hub's mirrors vary.
        self._http = HttpStore(run, replace(network, check_versions=False), {"headers": headers})
        self._commits: dict[tuple[str, ...], str] = {}
        self._urls: dict[str, str] = {}

    def _entry(self, info: dict[str, Any]) -> Entry | None:
        entry, filesystem = super()._entry(info), self.filesystem
        place = filesystem.resolve_path(info["name"])
        if entry and hasattr(place, "repo_id"):  # A bucket has no commits, and is read like any file system.
            repo = (place.repo_id, place.repo_type, place.revision)
            if repo not in self._commits:
                api = self._hub.HfApi(filesystem.endpoint, filesystem.token)
                self._commits[repo] = api.repo_info(repo[0], repo_type=repo[1], revision=repo[2]).sha
            self._urls[entry.path] = self._hub.hf_hub_url(
                repo[0],
                place.path_in_repo,
                repo_type=repo[1],
                revision=self._commits[repo],
                endpoint=filesystem.endpoint,
            )
        return entry

    def reader(self, entry: Entry) -> Reader:
        return (
            HttpReader(entry, self._http, self._urls[entry.path]) if entry.path in self._urls else super().reader(entry)
        )
