"""Making fsspec file systems, without asking a cloud's metadata service unless the user says so."""

import importlib.util
import os
from typing import Any

import fsspec

from .files import AccessError
from .paths import redact

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}


def protocols(url: str) -> list[str]:
    return [link.partition("://")[0] for link in url.split("::") if "://" in link]


def check_installed(url: str) -> None:
    for protocol in protocols(url):
        if protocol in _EXTRAS and importlib.util.find_spec(_EXTRAS[protocol][0]) is None:
            package, extra = _EXTRAS[protocol]
            raise ImportError(f"{protocol}:// needs {package}: pip install 'sprucfluo_like[{extra}]'")


def connect(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system and the path in it. Options are flat, or by protocol as for a chained URL."""
    check_installed(url)
    chain, options = protocols(url), dict(options)
    instance = options.pop("instance_credentials", False)
    if len(chain) == 1 and "::" not in url:
        own = {key: value for key, value in options.items() if key not in (*_EXTRAS, "http", "https")}
        options = {chain[0]: {**own, **options.get(chain[0], {})}}
    for protocol in set(chain) & set(_EXTRAS):
        prepare = _s3_options if _EXTRAS[protocol][1] == "s3" else _gcs_options
        options[protocol] = {"skip_instance_cache": True, **prepare(options.get(protocol, {}), instance)}
    try:
        return fsspec.core.url_to_fs(url, **options)
    except (OSError, ValueError) as error:
        raise AccessError(redact(f"{url}: {error}")) from None


def _s3_options(options: dict[str, Any], instance: bool) -> dict[str, Any]:
    if instance or options.get("anon") or "session" in options:
        return options
    from aiobotocore.session import AioSession

    session = AioSession(profile=options.get("profile"))
    session.get_component("credential_provider").remove("iam-role")
    return {**{key: value for key, value in options.items() if key != "profile"}, "session": session}


def _gcs_options(options: dict[str, Any], instance: bool) -> dict[str, Any]:
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # Its probe asks the metadata service.
    if options.get("token") is not None:
        return options
    if instance:
        return {**options, "token": "cloud"}
    folder = os.environ.get("CLOUDSDK_CONFIG") or (
        os.path.join(os.environ.get("APPDATA", ""), "gcloud") if os.name == "nt" else "~/.config/gcloud"
    )
    logged_in = os.path.exists(os.path.join(os.path.expanduser(folder), "application_default_credentials.json"))
    has_key = logged_in or bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))
    return {**options, "token": "google_default" if has_key else "anon"}
