"""Directories that are created atomically."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ocldata.errors import ConfigError


@contextmanager
def stage_directory(target: Path, may_replace: Callable[[], bool] = lambda: False) -> Iterator[Path]:
    """Yield a hidden directory that becomes `target` when the block exits without an error.

    `target` must be absent or empty, unless `may_replace()` returns True.
    """
    target = target.resolve()  # Write through a symbolic link, without replacing it.
    staging = target.with_name(f".{target.name}.partial")
    replaced = target.with_name(f".{target.name}.replaced")
    lock_file = target.with_name(f".{target.name}.lock")
    lock = FileLock(lock_file, blocking=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ConfigError(f"Another process is writing {target}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}.") from error

    def check_occupied() -> bool:
        occupied = target.exists() and (not target.is_dir() or any(target.iterdir()))
        if occupied and not may_replace():
            raise ConfigError(f"{target} already holds data, which is never overwritten. Move it or write elsewhere.")
        return occupied

    def remove_temporary_directories() -> None:
        for directory in (staging, replaced):
            shutil.rmtree(directory, ignore_errors=True)

    try:
        check_occupied()
        remove_temporary_directories()  # A killed run leaves them.
        staging.mkdir()
        yield staging
        if check_occupied():
            target.rename(replaced)
        staging.rename(target)
    finally:
        remove_temporary_directories()
        lock_file.unlink(missing_ok=True)
        lock.release()
