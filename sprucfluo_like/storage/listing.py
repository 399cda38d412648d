"""From patterns to the files of a source, in a fixed order."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from ..core.context import Run
from ..core.errors import DataError
from .connect import check_installed
from .files import Entry, Store
from .local import LocalStore, local_path
from .options import Network
from .paths import is_local, is_stray, may_match, redact

_HTTP = ("http://", "https://")


@dataclass(frozen=True, repr=False)  # Paths and options may hold credentials.
class Locations:
    """Where a source's files are, and how to reach them."""

    patterns: tuple[str, ...]
    fsspec_options: dict[str, Any]
    expand_globs: bool | None = None
    network: Network = Network()
    members: str | None = None  # A glob for the files to take from folders.
    cache: tuple[Path, int] | None = None  # A folder and a size.

    def __post_init__(self) -> None:
        for url in {_store_key(pattern) for pattern in self.patterns}:
            check_installed(url)

    def __repr__(self) -> str:
        more = f" and {len(self.patterns) - 1} more" if len(self.patterns) > 1 else ""
        return f"{redact(self.patterns[0])!r}{more}"

    def store(self, url: str, run: Run) -> Store:
        return run.shared(("store", id(self), _store_key(url)), lambda: self._new_store(url, run))

    def _new_store(self, url: str, run: Run) -> Store:
        if is_local(url):
            return LocalStore()
        from .filesystem import FileSystemStore
        from .http import HttpStore
        from .hub import HubStore
        from .shard_cache import ShardCache

        kind = HubStore if url.startswith("hf://") else FileSystemStore
        network, options = self.network, self.fsspec_options
        store = HttpStore(run, network, options) if url.startswith(_HTTP) else kind(run, network, url, options)
        if self.cache is not None:
            store.wrap_reader = ShardCache(*self.cache, run).wrap
        return store

    def is_glob(self, url: str) -> bool:
        if self.expand_globs is False:
            return False
        if url.startswith(_HTTP):
            return "*" in url.partition("?")[0]
        if is_local(url):
            return re.search(r"[*?[]", url) is not None and not os.path.exists(local_path(url))
        return re.search(r"[*?[]" if self.expand_globs else r"\*", url.partition("::")[0]) is not None

    def files(self, run: Run, sizes: bool = True) -> list[Entry]:
        """Patterns keep their order, and the files of a glob or a folder are sorted by name."""
        entries: list[Entry] = []
        for (store, globs), group in groupby(self.patterns, lambda url: (self.store(url, run), self.is_glob(url))):
            urls = list(group)
            for url, entry in zip(urls, [None] * len(urls) if globs else store.lookup(urls, sizes), strict=True):
                entries += [entry] if entry else self._expand(store, url, globs, run)
        for location, times in Counter(entry.path for entry in entries).most_common(1):
            if times > 1:
                run.warn_once(f"{redact(location)} is named {times} times in one source, and is read as often")
        return entries

    def _expand(self, store: Store, url: str, is_glob: bool, run: Run) -> list[Entry]:
        if self.expand_globs is False:
            raise DataError(f"{redact(url)}: is a folder, and expand_globs is False")
        matched = store.glob(url) if is_glob else {url: None}
        # Each file, by its path below the part of the pattern that is spelled out.
        fixed = re.split(r"[*?[]", url)[0].rpartition("/")[0]
        fixed = (local_path(fixed) if is_local(url) else fixed.partition("://")[2]).strip("/")
        below = {name: name.partition(fixed)[2] if is_glob and fixed in name and fixed else "" for name in matched}
        named = {
            entry.path: (entry, below[name] or name.rpartition("/")[2]) for name, entry in matched.items() if entry
        }
        for folder in sorted(name for name, entry in matched.items() if not entry):
            named.update({entry.path: (entry, f"{below[folder]}/{name}") for name, entry in store.walk(folder).items()})
        found = {path: entry for path, (entry, name) in named.items() if may_match(name, self.members)}
        strays = [path for path in found if is_stray(named[path][1].replace(os.sep, "/"))]
        if strays:
            strays.sort()
            shown = ", ".join(map(redact, strays[:5]))
            run.warn_once(f"{redact(url)}: leaving out {len(strays)} files that are not data: {shown}")
        names = sorted(found.keys() - set(strays), key=lambda name: name.replace(os.sep, "/"))
        if not names:
            raise DataError(f"{redact(url)}: {'no file matches' if is_glob else 'the folder holds no data file'}")
        return [found[name] for name in names]


def _store_key(url: str) -> str:
    """The same for URLs that one connection can serve."""
    if is_local(url):
        return ""
    first, _, rest = url.partition("::")
    protocol, _, path = first.partition("://")
    return f"{protocol}://{path.partition('/')[0]}::{rest}"
