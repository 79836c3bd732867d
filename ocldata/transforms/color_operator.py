"""The base of transforms that change the values of uint8 images, and their fusion."""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, RaggedColumn
from ocldata.core.kernel_queue import submit_kernel
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError
from ocldata.kernels.random_windows import draw_uniforms
from ocldata.operators.base import Operator, parse_field_names
from ocldata.transforms import layouts
from ocldata.transforms.arguments import parse_probability
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.geometric_operator import GeometricOperator
lazy from ocldata.kernels import color

type Parameters = dict[str, np.ndarray]
"""Arrays whose first axis is the row."""


def create_programs(is_applied: np.ndarray, opcodes: Any, arguments: Any, radii: Sequence[int] = (0, 0)) -> np.ndarray:
    """Return programs of `kernels.color`. `opcodes` and `arguments` broadcast to `[rows, steps]`."""
    opcodes = np.where(is_applied[:, None], opcodes, color.IDENTITY)
    programs = np.empty((*opcodes.shape, color.INSTRUCTION_SIZE))
    programs[..., 0], programs[..., 1], programs[..., 2:] = opcodes, arguments, radii
    return programs


def apply_programs(images: RaggedColumn, programs: np.ndarray, run_kernel: Callable[..., None]) -> RaggedColumn:
    """Replace rows with what `run_kernel(sources, shapes, programs, targets)` writes. Unchanged rows are not copied."""
    rows = color.find_changed_rows(programs)
    if not len(rows):
        return images
    is_all = len(rows) == len(images)
    changed, programs = (images, programs) if is_all else (images.take(rows), programs[rows])
    output = RaggedColumn.allocate(np.ascontiguousarray(changed.shapes), images.dtype)

    def fill_rows(part: slice) -> None:
        run_kernel(changed.addresses[part], output.shapes[part], programs[part], output.addresses[part])

    submit_kernel(fill_rows, len(rows), output.owner.nbytes)
    if is_all:
        return output
    addresses = images.addresses.copy()
    addresses[rows] = output.addresses
    return RaggedColumn(addresses, images.shapes, images.dtype, (output.owner, images.owner))


class ImageOperator(BuiltinOperator):
    """A random transform of uint8 images that keeps their shapes.

    Args:
        p: The probability of applying it to a sample.
        images: Images and videos, uint8 `[...,H,W,C]`. All fields and frames of a sample get the same parameters.
    """

    random = True
    accepts_any_channels = False

    def __init__(self, p: float, images: str | Iterable[str]) -> None:
        self.p = parse_probability(p)
        self.fields = self.images = parse_field_names(images)
        if not self.fields or len(set(self.fields)) < len(self.fields):
            raise ConfigError(f"{type(self).__name__} needs one or more distinct fields in 'images', not {images!r}.")
        importlib.import_module("ocldata.kernels.color")  # Compile now, so that no epoch or forked worker waits.

    @abstractmethod
    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        """Return each row's parameters, which include the boolean `is_applied`."""

    @abstractmethod
    def apply_parameters(self, images: RaggedColumn, parameters: Parameters) -> RaggedColumn: ...

    def draw_uniforms(self, seeds: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each row is transformed, and `[rows, count]` numbers in [0, 1)."""
        uniforms = draw_uniforms(seeds, count + 1)
        return uniforms[:, 0] < self.p, uniforms[:, 1:]

    def read_images(self, field: str, column: Column) -> RaggedColumn:
        images = layouts.as_numeric_column(field, column)
        for layout in layouts.get_image_layouts(images):
            self.check_layout(field, layout)
        return replace(images, tensor_type=None) if images.tensor_type else images

    def check_layout(self, field: str, layout: layouts.Layout) -> None:
        layouts.check_image(field, layout)
        if layout.dtype != np.uint8:
            raise layouts.create_layout_error(field, layout, f"uint8, the only dtype of {type(self).__name__}")
        if not self.accepts_any_channels and layout.shape[-1] not in (1, 3):
            raise layouts.create_layout_error(field, layout, f"1 or 3 channels for {type(self).__name__}")

    def infer_schema(self, schema: Schema) -> Schema:
        return schema | {
            f: FieldSpec(np.dtype(np.uint8), schema.get(f, FieldSpec()).shape, "image") for f in self.fields
        }

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        parameters = self.draw_parameters(seeds)
        columns = {
            field: self.apply_parameters(self.read_images(field, batch[field]), parameters) for field in self.fields
        }
        return batch.with_columns(columns)


class ColorOperator(ImageOperator):
    """An `ImageOperator` that is a program of `kernels.color`. Adjacent ones with the same fields are fused."""

    @abstractmethod
    def compile_programs(self, parameters: Parameters) -> np.ndarray: ...

    def apply_parameters(self, images: RaggedColumn, parameters: Parameters) -> RaggedColumn:
        return apply_programs(images, self.compile_programs(parameters), color.run_programs)

    def fuse(self, following: Operator) -> Operator | None:
        return FusedColorOperator([self]).fuse(following)


class FusedColorOperator(BuiltinOperator):
    """Color operators that run as one program, which reads and writes each image once."""

    random = True

    def __init__(self, operators: Sequence[Any]) -> None:
        self.operators, self.fields = tuple(operators), operators[0].fields

    def fuse(self, following: Operator) -> FusedColorOperator | None:
        operators = (*self.operators, following)
        is_fusable = all(map(_is_fusable, operators)) and following.fields == self.fields
        return FusedColorOperator(operators) if is_fusable else None

    def infer_schema(self, schema: Schema) -> Schema:
        return self.operators[0].infer_schema(schema)

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        pairs = zip(self.operators, seeds, strict=True)
        parts = [operator.compile_programs(operator.draw_parameters(own_seeds)) for operator, own_seeds in pairs]
        programs = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        strictest = min(self.operators, key=lambda operator: operator.accepts_any_channels)
        columns = {
            field: apply_programs(strictest.read_images(field, batch[field]), programs, color.run_programs)
            for field in self.fields
        }
        return batch.with_columns(columns)


class DeferredFlipOperator(BuiltinOperator):
    """A flip and the color operators after it. They commute, so the flip runs last, where `Normalize` absorbs it.

    Args:
        colors: The color operators.
        flip: The flip, or its fusion with the operators that follow `colors`.
    """

    random = True

    def __init__(self, colors: FusedColorOperator, flip: Operator) -> None:
        self.colors, self.flip, self.fields = colors, flip, flip.fields
        self.is_worth_caching = flip.is_worth_caching

    @classmethod
    def create(cls, flip: GeometricOperator, following: Operator) -> Operator | None:
        if _is_fusable(following) and set(following.fields) <= set(flip.images):
            return cls(FusedColorOperator([following]), flip)
        return None

    def fuse(self, following: Operator) -> Operator | None:
        if not isinstance(following, ColorOperator):
            flip = self.flip.fuse(following)
            return flip and DeferredFlipOperator(self.colors, flip)
        colors = self.colors.fuse(following) if isinstance(self.flip, GeometricOperator) else None
        return colors and DeferredFlipOperator(colors, self.flip)

    def infer_schema(self, schema: Schema) -> Schema:
        return self.flip.infer_schema(self.colors.infer_schema(schema))

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        end = 1 + len(self.colors.operators)
        flip_seeds = seeds[0] if end == len(seeds) else seeds[[0, *range(end, len(seeds))]]
        return self.flip.apply_batch(self.colors.apply_batch(batch, seeds[1:end]), flip_seeds)


def _is_fusable(operator: Operator) -> bool:
    """A user's subclass may override any method."""
    return isinstance(operator, ColorOperator) and operator.__module__ == "ocldata.transforms.color"
