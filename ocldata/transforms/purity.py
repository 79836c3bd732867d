"""Declarations about users' callables."""

from collections.abc import Callable
from functools import partial
from typing import Any, overload

from ocldata.operators.base import Operator


@overload
def pure[Function: Callable[..., Any]](function: Function, *, thread_safe: bool = False) -> Function: ...
@overload
def pure[Function: Callable[..., Any]](*, thread_safe: bool = False) -> Callable[[Function], Function]: ...
def pure(function: Any = None, *, thread_safe: bool = False) -> Any:
    """Declare that a function, or every instance of a class, is deterministic, so that its results may be cached.

    Args:
        function: The function, callable class or `Step` class.
        thread_safe: It also does not write into its input, and may run in several threads at once.
    """
    if function is None:
        return partial(pure, thread_safe=thread_safe)
    if isinstance(function, type) and issubclass(function, Operator):
        function.is_deterministic, function.uses_global_rng = True, False
        if thread_safe:
            function.mutates_input, function.releases_gil = False, True
        return function
    function.ocldata_pure = object()
    if thread_safe:
        function.ocldata_thread_safe = object()
    return function


def is_pure(function: object) -> bool:
    return _has_marker(function, "ocldata_pure")


def is_thread_safe(function: object) -> bool:
    return _has_marker(function, "ocldata_thread_safe")


def _has_marker(function: object, name: str) -> bool:
    """Markers do not count if they are inherited, or were copied onto a wrapper by `functools.wraps`."""
    copied = getattr(getattr(function, "__wrapped__", None), name, None)
    markers = (getattr(owner, "__dict__", {}).get(name) for owner in (function, type(function)))
    return any(marker is not None and marker is not copied for marker in markers)
