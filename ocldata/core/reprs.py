"""Short representations of configured objects."""

import inspect
import reprlib
from annotationlib import Format
from collections.abc import Callable
from typing import Any


class _ArgumentRepr(reprlib.Repr):
    def repr_function(self, function: Any, level: int) -> str:
        return function.__name__

    repr_builtin_function_or_method = repr_function

    def repr_ndarray(self, array: Any, level: int) -> str:
        return self.repr1(array.tolist(), level) if array.size <= self.maxlist else f"array of shape {array.shape}"

    def repr_instance(self, value: Any, level: int) -> str:
        return " ".join(super().repr_instance(value, level).split())  # A module's has many lines.


format_argument = _ArgumentRepr(maxstring=80, maxother=120, maxdict=8, maxlist=8, maxtuple=8).repr


def format_constructor_call(value: Any, format_value: Callable[[Any], str] = format_argument) -> str:
    """Return `Class(name=value)` for each parameter that is stored under its name and differs from its default."""
    parameters = inspect.signature(type(value).__init__, annotation_format=Format.STRING).parameters
    arguments = []
    for name, parameter in parameters.items():
        if name in vars(value):
            text, default = format_value(vars(value)[name]), parameter.default
            # Field names are stored as tuples.
            equivalents = [default, (default,)] if default is not None else [None, (), {}]
            if text not in map(format_value, equivalents):
                arguments.append(f"{name}={text}")
    return f"{type(value).__name__}({', '.join(arguments)})"
