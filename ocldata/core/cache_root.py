"""The root directory of everything that ocldata caches."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from ocldata.errors import ConfigError


def get_cache_root() -> Path:
    """`$OCLDATA_CACHE`, else the user's cache directory, else (if that is read-only) a private temporary directory."""
    if configured := os.environ.get("OCLDATA_CACHE"):
        return Path(configured).expanduser().absolute()
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory.
        root = Path(platformdirs.user_cache_dir("ocldata")).expanduser().absolute()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(root, os.W_OK | os.X_OK):
            return root
    with suppress(OSError):
        return create_private_directory(Path(tempfile.gettempdir()))
    raise ConfigError("Neither the home nor the temporary directory is writable. Set OCLDATA_CACHE to one that is.")


def create_private_directory(parent: Path) -> Path:
    """Create this user's directory in a shared `parent`. Raises PermissionError if another user created it first."""
    directory = parent / f"ocldata-{os.getuid()}"
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user")
    return directory
