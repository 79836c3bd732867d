"""Temporary changes to one object's attributes."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# FSDP swaps the entries of `_parameters` and keeps track of them, so the module's registries must stay as they are.
_MODULE_REGISTRIES = vars(torch.nn.Module()).keys() - {"_buffers"}


@contextmanager
def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Turn calls of `owner`'s method `name` into `wrapper(method, ...)`."""
    method, instance_attribute = getattr(owner, name), vars(owner).get(name)
    vars(owner)[name] = functools.wraps(method)(functools.partial(wrapper, method))
    try:
        yield
    finally:
        del vars(owner)[name]
        if instance_attribute is not None:
            vars(owner)[name] = instance_attribute


@contextmanager
def roll_back_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Undo assignments to `module`'s attributes, and in-place changes to their containers, tensors and arrays."""
    original = dict(vars(module))
    vars(module).update({name: _copy_state(original[name]) for name in original.keys() - _MODULE_REGISTRIES})
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(original)


def _copy_state(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if not isinstance(value, dict | list | set | deque | np.ndarray):
        return value
    result: Any = copy.copy(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _copy_state(item)
    return result
