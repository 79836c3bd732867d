"""The syntax of locations: local paths, URLs and `pipe:` commands."""

import re

PIPE_PREFIX = "pipe:"
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")


def is_remote(location: str) -> bool:
    return location.startswith(PIPE_PREFIX) or bool(_URL.match(location))


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def get_container_suffix(location: str) -> str:
    """The container of a chained URL, such as "::s3://b/c.zip" of "zip://a.tar::s3://b/c.zip". Otherwise ""."""
    match = re.match(r"(?:\w+::)*(?!https?:)\w+://.*?(::.*)", location)
    return match[1] if match else ""
