"""The sample cache's location. Processes share them through mappings, which only a local disk keeps coherent."""

import logging
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from ocldata.core.cache_root import create_private_directory, get_cache_root
from ocldata.core.resources import is_on_network
from ocldata.io.storage import get_cache_directory

log = logging.getLogger(__name__)


def get_local_cache_root() -> Path | None:
    """The cache's root, or a node-local one if it is on a network file system."""
    return _choose_local_root(get_cache_root(), os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir())


def get_samples_directory() -> Path | None:
    """The directory, or None if this machine has no private local one."""
    if (root := get_local_cache_root()) is None:
        return None
    directory = get_cache_directory("samples", root)
    # Records may hold pickles, so they are read only from where nobody else can write.
    if directory.stat().st_uid != os.getuid():
        log.warning("The sample cache is off: %s belongs to another user. Set OCLDATA_CACHE.", directory)
        return None
    directory.chmod(0o700)
    return directory


@cache
def _choose_local_root(root: Path, scratch: str) -> Path | None:
    if not is_on_network(root):
        return root
    if not is_on_network(Path(scratch)):
        with suppress(OSError):
            local = create_private_directory(Path(scratch))
            log.warning("%s is on a network file system, so samples are cached in %s.", root, local)
            return local
    log.warning("The sample cache is off: %s is on a network file system. Set OCLDATA_CACHE to a local disk.", root)
    return None
