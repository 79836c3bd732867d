"""Reduce the startup time of commands."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_gc_during_import() -> Iterator[None]:
    """Exclude the long-lived objects that importing torch and Lightning creates from garbage collection."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise triton reports its objects as leaks.
