"""When a decoded JPEG is not stored, decode only the window of the random crop that follows."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import EncodedColumn
from ocldata.errors import SampleError
from ocldata.execution.plan import ExecutionPlan
from ocldata.kernels.warp import SOURCE_WINDOW
from ocldata.operators.decode import DecodeOperator
from ocldata.sources.codecs.images import ImageDecoder
from ocldata.transforms.geometry import RandomCrop, RandomResizedCrop
lazy from ocldata.sources.codecs import jpeg_window


def add_partial_decoding(plan: ExecutionPlan) -> ExecutionPlan:
    """The decoder takes the crop's key, so that both draw the same window."""
    first, second, *others = plan.stages
    only_decodes = [type(node.transform) for node in first.nodes] == [DecodeOperator]
    crop = next(iter(second.nodes), None)
    if not (only_decodes and crop and type(crop.transform) in (RandomCrop, RandomResizedCrop)):
        return plan
    first = replace(first, unstored_nodes=(replace(crop, transform=PartialDecodeOperator(crop.transform)),))
    return replace(plan, stages=(first, second, *others))


class PartialDecodeOperator(DecodeOperator):
    """Leaves the pixels outside the window of `crop` uninitialized."""

    releases_gil = True
    mutates_input = uses_global_rng = False

    def __init__(self, crop: RandomCrop | RandomResizedCrop) -> None:
        self.crop = crop
        importlib.import_module("ocldata.sources.codecs.jpeg_window")  # Compile now, so that no forked worker waits.

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        columns = {}
        for field in self.crop.images:
            if isinstance(column := batch.columns.get(field), EncodedColumn):
                columns[field] = replace(column, decoders=self._choose_decoders(column, seeds))
        return batch.with_columns(columns).decode()

    def _choose_decoders(self, column: EncodedColumn, seeds: np.ndarray) -> list[Any]:
        frames = list(map(_find_frame, column.decoders, column.payloads, strict=True))
        sizes = np.array([(frame.height, frame.width) if frame else self.crop.size for frame in frames])
        try:
            windows = self.crop.compute_plans(sizes, seeds)[:, SOURCE_WINDOW]
        except SampleError:  # The crop reports it.
            return column.decoders
        return [
            partial(_decode_window, decode, frame, window) if frame else decode
            for decode, frame, window in zip(column.decoders, frames, windows.tolist(), strict=True)
        ]


def _find_frame(decode: Any, data: Any) -> jpeg_window.SequentialFrame | None:
    is_default = isinstance(decode, ImageDecoder) and decode.dtype == np.uint8
    return jpeg_window.find_sequential_frame(data, decode.limit) if is_default else None


def _decode_window(decode: Any, frame: jpeg_window.SequentialFrame, window: list[int], data: bytes) -> np.ndarray:
    is_faster = jpeg_window.is_faster_than_whole(frame, window, len(data))
    pixels = jpeg_window.decode_window(data, frame, window) if is_faster else None
    return decode(data) if pixels is None else pixels
