"""Configured transforms as text: their arguments, and the built-in equivalents of their torchvision steps."""

import inspect
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ocldata import transforms
from ocldata.cli.text import format_table
from ocldata.core.reprs import format_constructor_call
from ocldata.operators.chain import Node

_REPR = reprlib.Repr(maxother=60, maxstring=60, maxdict=3)


def format_transforms(nodes: Sequence[Node], indent: int) -> str:
    rows = [[node.name, format_constructor_call(node.transform, _format_value)] for node in nodes]
    for node in nodes:
        steps = [step for step in iterate_steps(node.transform) if type(step).__module__.startswith("torchvision.")]
        if names := [name for name in dict.fromkeys(type(s).__name__ for s in steps) if name in transforms.__all__]:
            rows.append([node.name, f"ocldata.transforms has a faster equivalent of torchvision's {', '.join(names)}."])
    return format_table(rows or [["none"]], indent=indent)


def iterate_steps(transform: Any) -> Iterator[Any]:
    """Yield a transform or callable, and then all that it wraps: the steps of a `Compose`, for example."""
    yield transform
    inner = getattr(transform, "views", None) or getattr(transform, "transforms", None)
    if type(transform).__name__ in ("Sequential", "ModuleList"):
        inner = list(transform)
    elif not isinstance(inner, Mapping | list | tuple):
        inner = [inner if inner is not None else getattr(transform, "transform", None)]
    for step in inner.values() if isinstance(inner, Mapping) else inner:
        if step is not None and not inspect.ismethod(step):
            yield from iterate_steps(step)


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping) and all(callable(one) or hasattr(one, "transforms") for one in value.values()):
        return "{" + ", ".join(f"{field}: {_format_value(function)}" for field, function in value.items()) + "}"
    if isinstance(steps := getattr(value, "transforms", None), list | Mapping):  # A Compose, or a view's chain.
        steps = [step for _, step in sorted(steps.items())] if isinstance(steps, Mapping) else steps
        return " > ".join(_format_value(step) for step in steps if step is not None)
    if callable(value):
        is_lambda = repr(value).startswith("lambda")
        return _REPR.repr(value) if is_lambda else getattr(value, "__name__", type(value).__name__)
    if isinstance(value, np.ndarray | tuple):
        value = value.tolist() if isinstance(value, np.ndarray) else list(value)
    return _REPR.repr(value).replace("'", "")
