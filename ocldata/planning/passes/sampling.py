"""Read `sampling_field`, as one number per sample, for weighted, balanced and bucketed sampling."""

import logging
import math
from collections.abc import Sized
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import MISSING, Column, DenseColumn, EncodedColumn, RaggedColumn
from ocldata.errors import ConfigError, DataError, SampleError, format_suggestion
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.operators.chain import Node
from ocldata.options import FIELD_SAMPLINGS
from ocldata.planning.passes.caching import attach_store
from ocldata.planning.passes.indexing import Optimize, Probe, find_dependencies, scan_samples
from ocldata.planning.passes.projection import project_fields
from ocldata.sampling.bucketed import BucketedOrder
from ocldata.sampling.index import SampleIndex
from ocldata.sampling.order import SourceOrder
from ocldata.sampling.weighted import WeightedOrder
from ocldata.sources.codecs.images import read_stored_geometry

log = logging.getLogger(__name__)

_CHANNEL_COUNTS = (1, 3, 4)
_OUTPUT = "__sampling__"


def apply_sampling_field(plan: ExecutionPlan, optimize: Optimize) -> ExecutionPlan:
    """Return the training plan with the order that its option `sampling` needs."""
    sampling, field = plan.options.sampling, plan.options.sampling_field
    if sampling not in FIELD_SAMPLINGS:
        return plan
    assert field is not None
    assert isinstance(plan.order, SourceOrder)
    values, is_valid = _scan_field(plan, field, optimize)
    if sampling == "bucketed":
        return replace(plan, order=BucketedOrder(plan.order, values))
    if sampling == "balanced":
        _, classes, counts = np.unique(values[is_valid], return_inverse=True, return_counts=True)
        values = np.zeros(len(values))
        values[is_valid] = 1 / counts[classes]
    if not values.any():
        raise DataError(f"sampling: {sampling} has nothing to draw: no sample has a weight above 0 in '{field}'.")
    index = plan.index if plan.index.has_draws else replace(plan.index, has_draws=True)
    return replace(plan, index=index, order=WeightedOrder(plan.order, values))


def _scan_field(plan: ExecutionPlan, field: str, optimize: Optimize) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's number, and whether it has one: `on_error: skip` leaves 0 for an unreadable sample."""
    probe = Node(("sampling_field",), _ReadNumbers(field, plan.options.sampling))
    scan_plan = project_fields(replace(plan, options=replace(plan.options, fields=None), transforms=(probe,)))
    positions: Any = slice(None)
    if field in scan_plan.fields:  # Without the decode operator, so that images stay encoded.
        if plan.index.parts:
            rows, positions = np.unique(np.asarray(plan.index.rows), return_inverse=True)
            scan_plan = replace(scan_plan, index=SampleIndex(len(rows), rows))
        order = SourceOrder(scan_plan.source, scan_plan.index, plan.seed, 0)
        nodes = [node for node in plan.transforms[:1] if getattr(node.transform, "completes_read", False)]
        stage = Stage("samples", (*find_dependencies(nodes, (field,)), probe))
        scan_plan = attach_store(replace(scan_plan, order=order, stages=(stage,)), None)
    else:
        nodes = [node for stage in plan.sample_stages for node in stage.nodes if node.keys != ("decode",)]
        nodes = find_dependencies(nodes, (field,))
        while nodes and not nodes[-1].transform.is_deterministic and not nodes[-1].is_expansion:
            nodes.pop()
        if not nodes or not all(node.transform.is_deterministic or node.transform.completes_read for node in nodes):
            raise ConfigError(
                f"sampling_field '{field}' is neither stored nor made by a deterministic (`pure`) transform."
                f" {format_suggestion(field, plan.source.fields)}"
            )
        probe = replace(probe, depth=len(plan.index.parts))
        scan_plan = optimize(replace(plan, stages=(Stage("samples", (*nodes, probe)),)))
    values = np.zeros(scan_plan.index.size, np.int64 if plan.options.sampling == "balanced" else np.float64)
    is_valid, errors = np.zeros(len(values), bool), []
    for (batch,) in scan_samples(scan_plan, field):
        errors += batch.errors
        if len(batch):
            column = batch[_OUTPUT]
            values[batch.sample_ids] = column.array if isinstance(column, DenseColumn) else list(column)
            is_valid[batch.sample_ids] = True
    if not is_valid.any():
        raise DataError(f"sampling_field '{field}' cannot be read from any sample. The first: {errors[0][1]}")
    if plan.options.sampling != "bucketed":  # These are never drawn, so they would not be reported later.
        for _, message in errors:
            log.warning("Skipped a bad sample: %s", message)
    return values[positions], is_valid[positions]


class _ReadNumbers(Probe):
    """Reduces a field to a weight, a class id or a size."""

    def __init__(self, field: str, sampling: str) -> None:
        super().__init__((field,))
        self.sampling = sampling

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        (field,) = self.fields
        column = batch[field]
        if self.sampling == "bucketed":
            numbers = _measure_column(column, field)
        elif self.sampling == "weighted":
            numbers = _convert_scalars(column.decode(), field, _convert_weight, np.float64)
        else:
            numbers = _convert_scalars(column.decode(), field, _convert_class, np.int64)
        if len(invalid := numbers[~np.isfinite(numbers) | (numbers < 0) & (self.sampling == "weighted")]):
            minimum = " of at least 0" * (self.sampling == "weighted")
            raise SampleError(f"field '{field}' is {invalid[0]}; expected a finite number{minimum}")
        return ColumnBatch({_OUTPUT: numbers}, batch.sample_ids)


def _convert_scalars(column: Column, field: str, convert: Any, dtype: type) -> np.ndarray:
    if isinstance(column, DenseColumn) and column.array.ndim == 1 and np.can_cast(column.array.dtype, dtype):
        return column.array.astype(dtype)
    values = list(column)
    if set(map(type, values)) <= {str, int}:  # Classes repeat, so each is converted once.
        numbers = {value: convert(value, field) for value in set(values)}
        return np.array(list(map(numbers.get, values)), dtype)
    return np.array([convert(_unwrap_scalar(value, field), field) for value in values], dtype)


def _unwrap_scalar(value: Any, field: str) -> Any:
    if value is MISSING or value is None:
        raise SampleError(f"field '{field}' is {'missing' if value is MISSING else 'null'}")
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    return value.item() if is_array and math.prod(value.shape) == 1 else value


def _convert_weight(value: Any, field: str) -> float:
    if not isinstance(value, Real):
        raise SampleError(f"field '{field}' holds {type(value).__name__}; sampling: weighted needs one number")
    return float(value)


def _convert_class(value: Any, field: str) -> int:
    if isinstance(value, str | bytes):
        return xxhash.xxh3_64_intdigest(ascii(value).encode()) >> 1
    if not isinstance(value, Real) or value % 1 != 0:
        found = value if isinstance(value, Real) else type(value).__name__
        raise SampleError(f"field '{field}' holds {found}; sampling: balanced needs one integer or text")
    return (int(value) + 2**63) % 2**64 - 2**63  # type: ignore[call-overload]


def _measure_column(column: Column, field: str) -> np.ndarray:
    if isinstance(column, DenseColumn) and column.array.ndim == 1:
        return column.array.astype(np.float64)
    if isinstance(column, RaggedColumn) and column.shapes.shape[1] in (1, 2):
        return column.shapes.prod(axis=1).astype(np.float64)
    # Text can begin like an image file, so one decoded row must confirm its header.
    if isinstance(column, EncodedColumn) and _read_aspect_ratio(column, 0) == _measure_row(column, 0, field):
        ratios = (_read_aspect_ratio(column, row) for row in range(len(column)))
        return np.array([ratio or _measure_row(column, row, field) for row, ratio in enumerate(ratios)])
    return np.array([_measure_value(value, field) for value in column.decode()], np.float64)


def _measure_row(column: Column, row: int, field: str) -> float:
    return _measure_value(next(iter(column.take(np.array([row])))), field)


def _read_aspect_ratio(column: EncodedColumn, row: int) -> float | None:
    """Return the upright width over height from an image's header, or None for any other payload."""
    payload = column.payloads[row]
    with suppress(Exception):  # Decoding the row then reports the cause.
        (height, width), orientation = read_stored_geometry(payload["bytes"] if isinstance(payload, dict) else payload)
        return height / width if orientation in (5, 6, 7, 8) else width / height
    return None


def _measure_value(value: Any, field: str) -> float:
    """Return a number's value, an image's width over height, an array's element count or a sequence's length."""
    if isinstance(value, Image.Image):
        return value.width / value.height
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        shape = value.shape
        if len(shape) == 3 and all(shape) and shape[2] in _CHANNEL_COUNTS:
            return shape[1] / shape[0]
        return (
            shape[2] / shape[1] if len(shape) == 3 and all(shape) and shape[0] in _CHANNEL_COUNTS else math.prod(shape)
        )
    value = _unwrap_scalar(value, field)
    if isinstance(value, dict) or not isinstance(value, Real | Sized):
        raise SampleError(f"field '{field}' holds {type(value).__name__}; expected a sequence, an image or a number")
    return len(value) if isinstance(value, Sized) else float(value)
