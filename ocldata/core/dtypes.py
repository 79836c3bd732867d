"""The dtype in which each field is delivered."""

from collections.abc import Mapping
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch

from ocldata.core import buffers
from ocldata.errors import ConfigError, DataError, format_suggestion

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = {name: getattr(torch, name) for name in ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64")}
NUMPY_DTYPES = {dtype: np.dtype(name) for name, dtype in _DTYPES.items() if name != "bfloat16"}
_CATEGORIES = {dtype: "floats" for dtype in _DTYPES.values() if dtype.is_floating_point}
_CATEGORIES |= {_DTYPES[name]: "integers" for name in _INTEGERS}


class Dtypes:
    """Target dtypes by field and by category (`integers`, `floats`). A field's own entry wins."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        if entries is not None and not isinstance(entries, Mapping):
            raise ConfigError(
                f"dtypes maps fields or categories to dtypes, as in {{integers: int64}}, not {entries!r}."
            )
        self.targets: dict[str, torch.dtype] = {}
        for field, dtype in (entries or {}).items():
            if dtype is None:
                continue
            name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
            if name not in _DTYPES:
                raise ConfigError(f"dtypes.{field}: unknown dtype '{name}'. {format_suggestion(name, _DTYPES)}")
            self.targets[field] = _DTYPES[name]

    @property
    def fields(self) -> set[str]:
        return set(self.targets) - {"integers", "floats"}

    def get_target(self, field: str, dtype: torch.dtype) -> torch.dtype:
        """The dtype to deliver. An entry for `a` also covers `a.b` within it."""
        while field and field not in self.targets:
            field = field.rpartition(".")[0]
        return self.targets.get(field or _CATEGORIES.get(dtype, ""), dtype)

    def check_castable(self, batch: Any) -> None:
        """Refuse an entry for a field that a batch holds as text or as other Python objects."""
        for field in self.fields:
            value = _find_first_value(_get_entry(batch, field))
            if isinstance(value, str | bytes | Number):
                kind = "text" if isinstance(value, str) else f"Python objects of type {type(value).__name__}"
                raise ConfigError(f"dtypes.{field}: the field holds {kind}, not an array. Convert it in a transform.")


def _get_entry(batch: Any, field: str) -> Any:
    """A dot may be part of a name, or lead into a dict."""
    if not isinstance(batch, Mapping):
        return None
    outer, dot, inner = field.partition(".")
    return batch[field] if field in batch else _get_entry(batch.get(outer), inner) if dot else None


def _find_first_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return next((found for found in map(_find_first_value, value) if found is not None), None)
    return value


def check_cast(field: str, tensor: torch.Tensor, target: torch.dtype) -> None:
    """Refuse a cast that would change an integer, or make an integer of what is not one."""
    if tensor.dtype == target or not _may_change_values(tensor.dtype, target) or not tensor.numel():
        return
    if tensor.is_cpu and _CATEGORIES.get(tensor.dtype) == "integers":
        values, (low, high) = tensor.numpy(), _get_exact_range(target)
        if low <= int(values.min()) and int(values.max()) <= high:
            return
    converted = tensor.to(target)
    changed = converted.to(tensor.dtype) != tensor
    # A round trip alone misses a sign that wraps around, and a value that saturates both ways.
    changed |= converted.double() != tensor.double()
    if target.is_floating_point:  # On ARM, 2**63 - 1 rounds up as a float and saturates back to itself.
        changed |= converted.double() >= float(torch.iinfo(tensor.dtype).max + 1)
    if changed.any():
        value = tensor.flatten()[int(changed.flatten().nonzero()[0])].item()
        raise DataError(f"Field '{field}' holds {value}, which {str(target).removeprefix('torch.')} cannot represent.")


def cast_tensor(tensor: torch.Tensor, target: torch.dtype) -> torch.Tensor:
    if tensor.dtype == target:
        return tensor
    if not tensor.is_cpu or tensor.requires_grad or tensor.dtype.is_floating_point or target not in NUMPY_DTYPES:
        return tensor.to(target)
    # numpy writes into pooled memory, and starts no OpenMP threads from inside a worker thread.
    out = buffers.allocate_array(tensor.shape, NUMPY_DTYPES[target])
    out[...] = tensor.numpy()
    return torch.from_numpy(out)


@cache
def _may_change_values(source: torch.dtype, target: torch.dtype) -> bool:
    if source.is_floating_point:
        return not target.is_floating_point
    (lowest, highest), (low, high) = _get_exact_range(source), _get_exact_range(target)
    return lowest < low or highest > high


@cache
def _get_exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The range within which a dtype holds every integer."""
    if dtype.is_floating_point:
        maximum = int(2 / torch.finfo(dtype).eps)
        return -maximum, maximum
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def view_tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values as flat uint8, for any dtype, and without a copy where they are contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not `view(-1)`: a tensor of one value counts as contiguous with any stride, and would keep it.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
