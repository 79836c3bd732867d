"""One shard's location and version."""

import hashlib
import json
import os
import time
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Shard:
    location: str = field(repr=False)  # An absolute path, a URL or a command. It may hold credentials.
    name: str  # For messages.
    size: int | None
    version_tag: str | None  # Changes when the contents do. None if only reading them can tell.
    may_have_index: bool = False  # A published index is requested unless a listing showed that there is none.

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")


def get_file_version_tag(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"


def wait_for_timestamp_change(changed_ns: int) -> None:
    """Wait until another write would get another timestamp, given a resolution of 10 ms or of a second."""
    resolution = 10**7 if changed_ns % 10**9 else 10**9 + 10**7
    if 0 < (remaining := changed_ns + resolution - time.time_ns()) <= resolution:
        time.sleep(remaining / 1e9)


def compute_digest(*values: object) -> str:
    return hashlib.blake2b(json.dumps(values, default=repr).encode(), digest_size=16).hexdigest()
