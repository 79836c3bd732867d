"""Augmentation policies: random operations at discrete magnitudes."""

import importlib
from abc import abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ocldata.core.columns import RaggedColumn
from ocldata.transforms import layouts
from ocldata.transforms.arguments import Fill, as_list, parse_number, split_fill
from ocldata.transforms.color_operator import ImageOperator, Parameters, apply_programs
from ocldata.transforms.resample import parse_interpolation
lazy from ocldata.kernels import policies

_GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
OPERATIONS = (*_GEOMETRIC, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize", "Identity")
"""torchvision's names. Those in `_GEOMETRIC` and `_BLENDS` have signed magnitudes."""

_MAX_COUNT = 10_000


def _compute_magnitudes(start: float, end: float, bin_count: int) -> np.ndarray:
    """With torch, whose float32 rounding decides the truncation of translations."""
    return torch.linspace(start, end, bin_count, dtype=torch.float32, device="cpu").double().numpy()


@lru_cache(maxsize=4096)
def _compute_translations(side: int, maximum: float, bin_count: int) -> np.ndarray:
    return np.append(side, np.trunc(_compute_magnitudes(0, maximum, bin_count)))


class _Policy(ImageOperator):
    """Attributes hold the magnitudes in the last bin. `max_posterize` is the number of bits that are cleared."""

    max_shear: float
    max_angle: float
    max_blend: float
    max_posterize: int

    def __init__(self, bin_count: int, interpolation: Any, fill: Fill, p: float, images: str | Iterable[str]) -> None:
        super().__init__(p, images)
        self.num_magnitude_bins = bin_count = parse_number("num_magnitude_bins", bin_count, 2, _MAX_COUNT, Integral)
        self.interpolation = parse_interpolation(interpolation, ("nearest", "bilinear"))
        values = [] if (fill := split_fill(fill)[0]) is None else as_list(fill)
        self.fill = np.array([round(parse_number("fill", value, 0, 255)) for value in values], np.uint8)
        maxima = [self.max_shear] * 2 + [0, 0, self.max_angle] + [self.max_blend] * len(_BLENDS)
        self.magnitudes = np.zeros((len(OPERATIONS), bin_count))  # Translations depend on the image size.
        self.magnitudes[: len(maxima)] = [_compute_magnitudes(0, maximum, bin_count) for maximum in maxima]
        cleared_bits = np.arange(bin_count, dtype=np.float32) / ((bin_count - 1) / self.max_posterize)
        self.magnitudes[OPERATIONS.index("Posterize")] = (8 - cleared_bits).round()
        self.magnitudes[OPERATIONS.index("Solarize")] = 255 * _compute_magnitudes(1, 0, bin_count)
        importlib.import_module("ocldata.kernels.policies")  # Compile now, so that no epoch or forked worker waits.

    @abstractmethod
    def get_max_translation(self, side: int) -> float: ...

    def draw_steps(self, seeds: np.ndarray, step_count: int) -> Parameters:
        """Draw `[rows, step_count]` indices into `OPERATIONS`, magnitude bins and signs."""
        is_applied, steps = np.empty(len(seeds), bool), np.empty((3, len(seeds), step_count), np.int64)
        policies.draw_steps(seeds, self.p, self.num_magnitude_bins, is_applied, steps)
        return {"is_applied": is_applied, "operations": steps[0], "bins": steps[1], "signs": steps[2]}

    def check_layout(self, field: str, layout: layouts.Layout) -> None:
        super().check_layout(field, layout)
        if len(self.fill) not in (0, 1, layout.shape[-1]):
            raise layouts.create_layout_error(field, layout, f"{len(self.fill)} channels, one for each value of 'fill'")

    def apply_parameters(self, images: RaggedColumn, parameters: Parameters) -> RaggedColumn:
        sides = set(images.shapes[:, -3:-1].ravel().tolist())
        tables = [_compute_translations(one, self.get_max_translation(one), self.num_magnitude_bins) for one in sides]
        steps = map(parameters.__getitem__, ("is_applied", "operations", "bins", "signs"))
        programs = policies.compile_policies(*steps, images.shapes, self.magnitudes, np.array(tables))
        return apply_programs(images, programs, self._run_programs)

    def _run_programs(self, *arrays: np.ndarray) -> None:
        fill = self.fill.repeat(3) if len(self.fill) == 1 else self.fill  # Gray rows read only the first value.
        policies.run_policies(*arrays, self.interpolation == "bilinear", fill)


class RandAugment(_Policy):
    """Apply `num_ops` operations, each uniform among 14, at one magnitude with a random sign.

    Args:
        num_ops: The number of operations.
        magnitude: The index of the magnitude, below `num_magnitude_bins`.
        num_magnitude_bins: The number of magnitudes, from none to the maximum.
        interpolation: `nearest` or `bilinear`, for shears and rotations.
        fill: The value outside a warped image: one number, or one per channel. The default is black.
        p, images: See `ImageOperator`.
    """

    max_shear, max_angle, max_blend, max_posterize = 0.3, 30.0, 0.9, 4

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
        *,
        p: float = 1.0,
        images: str | Iterable[str] = ("image",),
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill, p, images)
        self.num_ops = parse_number("num_ops", num_ops, 0, _MAX_COUNT, Integral)
        self.magnitude = parse_number("magnitude", magnitude, 0, self.num_magnitude_bins - 1, Integral)

    def get_max_translation(self, side: int) -> float:
        return 150 / 331 * side

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        parameters = self.draw_steps(seeds, self.num_ops)
        parameters["bins"].fill(self.magnitude)
        return parameters


class TrivialAugmentWide(_Policy):
    """Apply one operation, uniform among 14, at a uniform magnitude with a random sign.

    Args:
        num_magnitude_bins, interpolation, fill: See `RandAugment`.
        p, images: See `ImageOperator`.
    """

    max_shear, max_angle, max_blend, max_posterize = 0.99, 135.0, 0.99, 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
        *,
        p: float = 1.0,
        images: str | Iterable[str] = ("image",),
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill, p, images)

    def get_max_translation(self, side: int) -> float:
        return 32.0

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        return self.draw_steps(seeds, 1)
