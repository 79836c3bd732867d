"""Summaries of batches that can be stored as JSON."""

import hashlib

import numpy as np
import torch

from ocldata.sparse import SparseTensor


def describe_value(value, arrays):
    """The container types, dtypes, shapes and plain values as text. Appends each array's elements to `arrays`."""
    type_name = "list" if isinstance(value, list) else type(value).__name__  # Its subclasses are internal.
    if isinstance(value, torch.Tensor):
        arrays.append((value.float() if value.dtype == torch.bfloat16 else value).numpy())
    elif isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
    elif isinstance(value, SparseTensor):
        return f"{type_name} {describe_value([value.feats, value.coords, value.stride], arrays)}"
    elif isinstance(value, dict):
        items = (f"{name}: {describe_value(value[name], arrays)}" for name in sorted(value))
        return f"{type_name}({', '.join(items)})"
    elif isinstance(value, list | tuple):
        return f"{type_name}({', '.join(describe_value(item, arrays) for item in value)})"
    else:
        assert isinstance(value, str | bytes | int | float | None), type_name
        return repr(value)
    return f"{type_name} {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def summarize_field(values, is_approximate):
    """The first value's description and a digest of all values.

    The digest of an approximate field omits the elements. A position-weighted mean of them is added instead.
    """
    arrays = []
    descriptions = [describe_value(value, arrays) for value in values]
    digest = hashlib.sha256("\n".join(descriptions).encode())
    for array in [] if is_approximate else arrays:
        digest.update(array.tobytes())
    summary = f"{descriptions[0][:60]} #{digest.hexdigest()[:12]}"
    if not is_approximate:
        return summary
    elements = np.concatenate([array.ravel() for array in arrays]).astype(np.float64)
    return {"layout": summary, "weighted_mean": np.average(np.abs(elements), weights=np.arange(elements.size) % 97)}


def summarize_epoch(batches, approximate_fields=()):
    """The keys of each batch (or sample), and one summary per field."""
    batches = list(batches)
    keys = [batch["__key__"] for batch in batches]
    summary = {"keys": " | ".join(key if isinstance(key, str) else " ".join(key) for key in keys)}
    for field in sorted({field for batch in batches for field in batch}):
        summary[field] = summarize_field([batch[field] for batch in batches], field in approximate_fields)
    return summary
