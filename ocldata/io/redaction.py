"""Remove the credentials in URLs and commands from messages and logs."""

import logging
import re
from urllib.parse import unquote

from ocldata.io.locations import PIPE_PREFIX, TAR_NAME

_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:]*:(?!:|\d+/)\S*|[^/\s]*)@")
_QUERY = re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*|(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
_WORD = re.compile(r"[^\s'\"=:&?@/;|,]{4,}")


def redact_urls(text: str) -> str:
    """Remove the user, the password and the query from each URL in `text`."""
    return _QUERY.sub(r"\1\2", _USER_INFO.sub("", text))


def redact_location(location: str) -> str:
    """A path, a URL or a command without its credentials."""
    if not location.startswith(PIPE_PREFIX):
        return redact_urls(location.replace(" ", "\0")).replace("\0", " ") if "://" in location else location
    # Any word of a command may be a secret, so only its program and the shards that it names are shown.
    words = [word.strip("'\"") for word in redact_urls(location.removeprefix(PIPE_PREFIX)).split()]
    program = words[0] if words and "=" not in words[0] else ""
    shard_names = [word for word in words[1:] if TAR_NAME.search(word) and "=" not in word]
    return " ".join([PIPE_PREFIX + program, "...", *shard_names])


def redact_message(text: str, location: str) -> str:
    """Remove the credentials of `location` from another program's message about it."""
    public_words = set(_WORD.findall(redact_location(location)))
    secret_words = {*_WORD.findall(location), *_WORD.findall(unquote(location))} - public_words
    text = redact_urls(text)
    for word in sorted(secret_words, key=len, reverse=True):
        text = text.replace(word, "***")
    return text


def redact_log_record(record: logging.LogRecord) -> bool:
    """A logging filter for libraries that log whole URLs."""
    record.msg, record.args, record.exc_info = redact_urls(record.getMessage()), (), None
    return True
