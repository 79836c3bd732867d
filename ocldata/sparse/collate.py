"""Batches of point clouds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ocldata.errors import DataError
from ocldata.sparse.tensor import InverseMap, SparseTensor, as_tensor, make_ntuple


def sparse_collate(inputs: Sequence[Any], *, batch_last: bool = False) -> SparseTensor:
    """Concatenate clouds, adding the sample index as a column of the coordinates.

    Args:
        inputs: Objects with `feats`, `coords` and `stride`, such as torchsparse's tensors.
        batch_last: Whether the sample index is the last column instead of the first.
    """
    if not len(inputs):
        raise DataError("There are no sparse tensors to collate.")
    strides = [make_ntuple(cloud.stride, 3) for cloud in inputs]
    _check_equal("strides", strides)
    _check_equal("feature shapes", [list(cloud.feats.shape[1:]) for cloud in inputs])
    _check_equal("coordinate shapes", [list(cloud.coords.shape[1:]) for cloud in inputs])
    sizes = [len(cloud.coords) for cloud in inputs]
    feats = _concatenate([cloud.feats for cloud in inputs])
    if [len(cloud.feats) for cloud in inputs] != sizes:
        raise DataError("A sparse tensor has different numbers of feats and coords.")

    positions = _concatenate([cloud.coords for cloud in inputs])
    # Never narrower than int32, which holds any sample index.
    dtype = torch.promote_types(positions.dtype, torch.int32)
    coords = positions.new_empty((len(positions), positions.shape[1] + 1), dtype=dtype)
    coords[:, slice(None, -1) if batch_last else slice(1, None)] = positions
    for index, rows in enumerate(coords.split(sizes)):
        rows[:, -1 if batch_last else 0] = index

    if not isinstance(inputs[0], InverseMap):
        return SparseTensor(feats, coords, strides[0])
    voxel_offset = 0
    for rows in feats.split(sizes):
        if len(rows):
            voxel_offset = int(rows.add_(voxel_offset).max()) + 1  # Every voxel has a point, so this counts them.
    return InverseMap(feats, coords, strides[0])


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """Collate dicts, nested ones too: sparse tensors are concatenated, arrays stacked and the rest listed."""
    return _collate_dicts(inputs, "") if len(inputs) and isinstance(inputs[0], Mapping) else list(inputs)


def _collate_dicts(samples: Sequence[Mapping[Any, Any]], prefix: str) -> dict[Any, Any]:
    for sample in samples:
        if mismatch := sample.keys() ^ samples[0].keys():
            raise DataError(f"Cannot collate field '{prefix}{min(map(str, mismatch))}': only some samples have it.")
    batch = {}
    for name, first_value in samples[0].items():
        values = [sample[name] for sample in samples]
        if isinstance(first_value, Mapping):
            batch[name] = _collate_dicts(values, f"{prefix}{name}.")
            continue
        try:
            batch[name] = _collate_values(values)
        except (DataError, TypeError) as error:
            raise type(error)(f"Cannot collate field '{prefix}{name}': {error}") from error
    return batch


def _collate_values(values: list[Any]) -> Any:
    _check_equal("types", kinds := [_classify_value(value) for value in values])
    if kinds[0] == "sparse tensor":
        return sparse_collate(values)
    if kinds[0] != "array":
        return values
    _check_equal("shapes", [list(value.shape) for value in values], " Wrap per-point arrays in a SparseTensor.")
    return _concatenate([value[None] for value in values])


def _classify_value(value: Any) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return "array"
    return "sparse tensor" if all(hasattr(value, name) for name in ("coords", "feats", "stride")) else "other"


def _concatenate(parts: list[Any]) -> torch.Tensor:
    if all(isinstance(part, np.ndarray) for part in parts):
        return as_tensor(np.concatenate(parts))  # One copy, also of read-only arrays.
    return torch.cat([as_tensor(part) for part in parts])


def _check_equal(description: str, values: list[Any], hint: str = "") -> None:
    for index, value in enumerate(values):
        if value != values[0]:
            raise DataError(f"The {description} differ: {values[0]} in sample 0, {value} in sample {index}.{hint}")
