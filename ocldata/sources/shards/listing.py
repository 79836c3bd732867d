"""Find the shards that URLs name, with as few requests as possible."""

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from fnmatch import fnmatchcase
from itertools import chain, takewhile
from typing import Any
from urllib.parse import unquote

lazy from fsspec.utils import glob_translate

from ocldata.errors import DataError, MissingDataError
from ocldata.io.connections import LOOKUP_CONNECTION_ATTEMPTS, fetch_http_metadata, list_http_links
from ocldata.io.filesystems import encode_url, get_filesystem, get_object_version_tag
from ocldata.io.locations import PIPE_PREFIX, TAR_NAME, get_container_suffix, is_http
from ocldata.io.redaction import redact_location
from ocldata.io.retries import RequestRefusedError, call_with_retries
from ocldata.io.threads import map_in_daemon_threads
from ocldata.sources.patterns import expand_braces, get_natural_sort_key
from ocldata.sources.shards.index import PUBLISHED_SUFFIX
from ocldata.sources.shards.names import select_tar_names
from ocldata.sources.shards.shard import Shard, wait_for_timestamp_change

_CONCURRENT_LOOKUPS = 16
_MIN_URLS_FOR_LISTING = 64  # One listing request describes a thousand objects, but includes unrelated ones.

Metadata = dict[str, Any]


def find_remote_shards(patterns: Iterable[str]) -> list[Shard]:
    groups = [expand_braces(pattern) for pattern in patterns]
    listed = {shard.location: [shard] for group in groups for shard in _list_common_prefix(group)}
    urls = list(chain.from_iterable(groups))
    inner_thread_count = max(_CONCURRENT_LOOKUPS * 2 // len(urls), 1)  # Bounds the sockets of nested lookups.

    def find_shards(url: str) -> list[Shard]:
        return listed.get(url) or _find_shards(url, min(inner_thread_count, _CONCURRENT_LOOKUPS))

    return list(chain.from_iterable(map_in_daemon_threads(find_shards, urls, _CONCURRENT_LOOKUPS)))


def _list_common_prefix(urls: list[str]) -> list[Shard]:
    """The objects with the common prefix of `urls`, if those are many in one directory that may be listed."""
    pairs = zip(min(urls), max(urls), strict=False)
    prefix = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if (
        len(urls) >= _MIN_URLS_FOR_LISTING
        and not (prefix.startswith(PIPE_PREFIX) or "::" in urls[0] or is_http(prefix) or glob.has_magic(prefix))
        and prefix.count("/") > 2
        and all("/" not in url.removeprefix(prefix) for url in urls)
    ):
        with suppress(MissingDataError, RequestRefusedError):
            return call_with_retries(lambda: _find_store_shards(prefix + "*"), urls[0], LOOKUP_CONNECTION_ATTEMPTS)
    return []


def _find_shards(url: str, thread_count: int) -> list[Shard]:
    if url.startswith(PIPE_PREFIX):
        return [Shard(url, redact_location(url), None, None)]
    if is_http(url):
        shards = sorted(
            _find_http_shards(url, thread_count), key=lambda shard: get_natural_sort_key(unquote(shard.location))
        )
    else:
        shards = call_with_retries(lambda: _find_store_shards(url), url, LOOKUP_CONNECTION_ATTEMPTS)
    if not shards:
        raise MissingDataError(f"No shard matches {redact_location(url)}.")
    return shards


def _create_shard(url: str, metadata: Metadata, may_have_index: bool) -> Shard:
    if metadata.get("contentEncoding") == "gzip":  # gcsfs would decompress each range separately.
        raise DataError(f"Shard {redact_location(url)} has the Content-Encoding gzip. Upload it again without.")
    return Shard(url, redact_location(url), metadata.get("size"), get_object_version_tag(metadata), may_have_index)


def _find_store_shards(url: str) -> list[Shard]:
    """The shards that a URL names in a store with listings, such as S3."""
    filesystem, path = get_filesystem(url)
    filesystem.invalidate_cache()
    path, can_publish = path.rstrip("/"), not get_container_suffix(url)
    if pattern := _get_glob_pattern(filesystem, path):
        listed, matches = _match_glob(filesystem, pattern)
    else:
        try:
            listed, matches = {path: filesystem.info(path)}, [path]
        except PermissionError:  # S3 answers 403 for a missing object, even to a user who may list that prefix.
            listed, matches = {path: {"type": "directory"}}, [path]
        if listed[path]["type"] != "directory":
            return [_create_shard(url, listed[path], can_publish)]
    files = [name for name in matches if listed[name]["type"] != "directory"]
    for directory in [] if files else matches:
        children = _index_by_name(filesystem.ls(directory, detail=True))
        listed |= children
        files += _select_tar_paths(children, directory, redact_location(url))
    return [
        _create_shard(
            _replace_path(url, filesystem, path, name), listed[name], can_publish and name + PUBLISHED_SUFFIX in listed
        )
        for name in sorted(files, key=get_natural_sort_key)
    ]


def _get_glob_pattern(filesystem: Any, path: str) -> str | None:
    """The glob that a path means, if any. An existing path is literal, even with brackets in its name."""
    root = path
    with suppress(PermissionError):
        while glob.has_magic(root) and ("*" in root or not filesystem.exists(root)):
            root = root.rpartition("/")[0]
        return None if root == path else glob.escape(root) + path.removeprefix(root)
    return path


def _match_glob(filesystem: Any, pattern: str) -> tuple[dict[str, Metadata], list[str]]:
    """A listing that also holds the matches' published indexes, and the matches that are not hidden."""
    listed = _index_by_name(filesystem.glob(pattern if pattern.endswith("*") else pattern + "*", detail=True).values())
    matcher, pattern_parts = re.compile(glob_translate(pattern)), pattern.split("/")
    return listed, [
        name
        for name in listed
        if matcher.match(name)
        and not name.endswith(PUBLISHED_SUFFIX)
        and not any(part.startswith(".") and part not in pattern_parts for part in name.split("/"))
    ]


def _index_by_name(objects: Iterable[Metadata]) -> dict[str, Metadata]:
    """An empty object such as "train/", with which web consoles mark a directory, counts as that directory."""
    return {
        item["name"].rstrip("/"): item | {"type": "directory"} if item["name"].endswith("/") else item
        for item in objects
    }


def _select_tar_paths(children: Mapping[str, Metadata], directory: str, display_name: str) -> list[str]:
    paths = {
        path.rpartition("/")[2] + "/" * (metadata["type"] == "directory"): path
        for path, metadata in children.items()
        if path != directory or metadata["type"] != "directory"
    }
    return [paths[name] for name in select_tar_names(paths, display_name)]


def _replace_path(url: str, filesystem: Any, path: str, new_path: str) -> str:
    """`url` with `new_path` in place of `path`. Its host, credentials and container are kept."""
    outer_url = url.removesuffix(container := get_container_suffix(url))
    head, found, _ = outer_url.rpartition(path) if path else (outer_url.rstrip("/") + "//", True, "")
    return (head + new_path if found else filesystem.unstrip_protocol(new_path)) + container


def _find_http_shards(url: str, thread_count: int) -> list[Shard]:
    """The shards that a URL names on a web server. fsspec's glob would take a failed request for an empty listing."""
    base_url, separator, query = encode_url(url).partition("?")
    listings: dict[str, set[str]] = {}

    def list_children(directory: str) -> set[str]:
        listings[directory] = {name for link in list_http_links(directory) if "/" not in (name := link.rstrip("/"))}
        return listings[directory]

    def look_up_url(base_url: str) -> list[Shard]:
        directory, _, name = base_url.rpartition("/")
        if name:
            full_url = base_url + separator + query
            metadata = call_with_retries(lambda: fetch_http_metadata(full_url), full_url, LOOKUP_CONNECTION_ATTEMPTS)
            if metadata["mimetype"] != "text/html" or TAR_NAME.search(base_url) or query:
                if "ETag" not in metadata and (modified := parsedate_tz(metadata.get("Last-Modified", ""))):
                    wait_for_timestamp_change(mktime_tz(modified) * 10**9)
                may_have_index = directory not in listings or name + PUBLISHED_SUFFIX in listings[directory]
                # Some servers answer HEAD with Content-Length: 0.
                return [_create_shard(full_url, metadata | {"size": metadata["size"] or None}, may_have_index)]
            directory = base_url
        names = select_tar_names(list_children(directory), redact_location(directory))
        return look_up_urls([f"{directory}/{name}" for name in names])

    def look_up_urls(urls: list[str]) -> list[Shard]:
        return list(chain.from_iterable(map_in_daemon_threads(look_up_url, urls, thread_count)))

    scheme, _, host, *parts = base_url.split("/")
    matches = [f"{scheme}//{host}"]
    for part in parts:
        matches = [
            f"{match}/{name}"
            for match in matches
            for name in (list_children(match) if "*" in part else [part])
            if name == part or (fnmatchcase(unquote(name), unquote(part)) and not name.endswith(PUBLISHED_SUFFIX))
        ]
    return look_up_urls(matches)
