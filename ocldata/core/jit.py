"""The one way in which ocldata compiles loops."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numba
from numba.core import types
from numba.extending import intrinsic

from ocldata.core.cache_root import get_cache_root
from ocldata.errors import ConfigError


def kernel(
    signature: Any = None, holds_gil: bool = False, is_inner: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Compile a loop that releases the GIL, and keep the machine code on disk.

    With a signature it is loaded at import, so that no epoch and no forked worker waits for the compiler.
    `holds_gil` is for loops that take microseconds, where reacquiring the GIL would cost more than the loop.
    `is_inner` is for a function that a hot loop calls: it is inlined, counts no references and cannot allocate.
    """
    options: dict[str, Any] = {"_nrt": False, "forceinline": True} if is_inner else {}
    njit = partial(numba.njit, signature, nogil=not holds_gil, error_model="numpy", **options)

    def compile_function(function: Callable[..., Any]) -> Any:
        with suppress(RuntimeError, OSError):  # Neither `__pycache__` nor the user's cache directory is writable.
            return njit(cache=True)(function)
        with suppress(RuntimeError, OSError, ConfigError):
            (directory := get_cache_root() / "kernels").mkdir(mode=0o700, parents=True, exist_ok=True)
            if directory.stat().st_uid == os.getuid():  # It holds machine code.
                numba.config.CACHE_DIR = str(directory)  # type: ignore[attr-defined]
                return njit(cache=True)(function)
        return njit()(function)

    return compile_function


def readonly(dtype: Any, ndim: int = 1, layout: Literal["C", "A"] = "C") -> Any:
    """The type of an input array in a signature. It accepts writable arrays too."""
    return types.Array(dtype, ndim, layout, readonly=True)


OUTPUT_BYTES = types.int8[::1]
"""For bytes that a kernel writes. FFCV makes numba's `uint8[::1]` read-only for its whole process."""


def _define_byte_pointer(_typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


byte_pointer: Any = intrinsic(_define_byte_pointer)
"""Inside a kernel, the bytes at an integer address: `numba.carray(byte_pointer(address), size)`."""
