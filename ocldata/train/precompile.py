"""Compile the kernels on several cores, which is needed once after an installation."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import import_module

lazy from ocldata.kernels.planes import _deinterleave

# Concurrent groups share no kernel: numba writes a kernel's index before its code, so a reader could load stale code.
SHARED_MODULES = ("ocldata.core.copying",)
LOCAL_MODULES = ("pytorch_lightning", "ocldata.sampling", "ocldata.sparse", "ocldata.cache.masks")
SUBPROCESS_MODULES = (
    ("ocldata.sources.shards.source",),
    ("ocldata.kernels.warp", "ocldata.kernels.normalize", "ocldata.kernels.random_windows", "ocldata.kernels.erase"),
)


def needs_compilation() -> bool:
    """Whether a small kernel, which only loaders import, was missing from a writable cache."""
    return bool(_deinterleave.stats.cache_misses and _deinterleave.stats.cache_path)


def precompile_kernels() -> None:
    """Fill numba's cache. What a subprocess fails to compile is compiled when this process imports it."""
    if os.process_cpu_count() == 1 or not needs_compilation():
        return
    print("Compiling ocldata's kernels, which is needed once after an installation.", file=sys.stderr, flush=True)
    for module in SHARED_MODULES:
        import_module(module)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        for modules in SUBPROCESS_MODULES:
            command = [sys.executable, "-P", "-c", f"import {', '.join(modules)}"]
            with suppress(OSError):
                stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
        for module in LOCAL_MODULES:
            import_module(module)
