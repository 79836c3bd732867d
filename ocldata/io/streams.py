"""Read a URL, a command's output or a file from start to end. Use within `call_with_retries`."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from ocldata.errors import DataError
from ocldata.io.connections import S3_PREFIXES, Stream, open_connection
from ocldata.io.filesystems import get_filesystem, get_object_version_tag
from ocldata.io.locations import PIPE_PREFIX
from ocldata.io.redaction import redact_location
from ocldata.io.retries import CommandError

# A worker forked while a command starts would inherit the command's pipe, and its output would never end.
_spawn_lock = threading.Lock()
os.register_at_fork(before=_spawn_lock.acquire, after_in_parent=_spawn_lock.release, after_in_child=_spawn_lock.release)


class ContentChangedError(DataError):
    """The received object is not the one that was listed or indexed."""


@contextmanager
def open_stream(location: str, size: int | None = None, version_tag: str | None = None) -> Iterator[Stream]:
    """Raises `ContentChangedError` if the object no longer has the given `size` or `version_tag`."""
    if location.startswith(PIPE_PREFIX):
        with _open_command_output(location.removeprefix(PIPE_PREFIX)) as output:
            yield output
        return
    if location.startswith("/"):
        with Path(location).open("rb") as file:
            yield file
        return
    changed_error = ContentChangedError(f"Shard {redact_location(location)} changed after it was found. Start again.")
    connection = open_connection(location)
    with closing(connection.stream) as stream:
        if size is not None and connection.size not in (None, size):
            raise changed_error
        # Not checked for HTTP, where mirrors of one file differ in ETag.
        if version_tag and location.startswith(S3_PREFIXES) and connection.version_tag != version_tag:
            raise changed_error
        yield stream
    if version_tag and connection.filesystem:  # It was read in ranges, which could come from two versions.
        filesystem, path = get_filesystem(location)
        filesystem.invalidate_cache(path)
        if get_object_version_tag(filesystem.info(path)) != connection.version_tag:
            raise changed_error


@contextmanager
def _open_command_output(command: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as stderr:
        with _spawn_lock:
            process = subprocess.Popen(
                command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
            )
        with process:
            assert process.stdout
            try:
                yield process.stdout
            except EOFError:  # If the command failed, that explains more than its truncated output.
                if not process.wait():
                    raise
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            stderr.seek(max(stderr.tell() - 1000, 0))
            last_lines = stderr.read().decode(errors="replace").splitlines()[-3:]
            raise CommandError("; ".join([f"the command ended with status {process.returncode}", *last_lines]))
