"""Color jitter, grayscale, blur and solarization."""

import importlib
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ocldata.errors import ConfigError
from ocldata.transforms.arguments import as_list, parse_number
from ocldata.transforms.color_operator import ColorOperator, Parameters, create_programs
lazy from ocldata.kernels import color, jitter

type Range = float | Sequence[float] | None

_MAX_FACTOR = 1_000_000  # The kernels convert up to 255 times this to int32.
_MAX_KERNEL_SIZE = 255  # The rounding error of the 16-bit blur grows with it.


def _parse_pair(name: str, value: Any, *limits: Any) -> tuple[Any, Any]:
    """Return the two numbers of a list, or one number twice."""
    if len(values := as_list(value)) not in (1, 2):
        raise ConfigError(f"'{name}' must be one number or a list of two, not {value!r}.")
    return parse_number(name, values[0], *limits), parse_number(name, values[-1], *limits)


def _parse_range(name: str, value: Any, *limits: float) -> tuple[float, float]:
    low, high = _parse_pair(name, value, *limits)
    if low > high:
        raise ConfigError(f"'{name}' must be [low, high] with low <= high, not {value!r}.")
    return low, high


def _parse_jitter(name: str, value: Any, neutral: float, low: float, high: float) -> tuple[float, float] | None:
    """Return None for a range that changes nothing."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        if len(value := list(value)) != 2:
            raise ConfigError(f"'{name}' must be one number or [low, high], not {value!r}.")
        bounds = _parse_range(name, value, low, high)
    else:
        deviation = 0 if value is None else parse_number(name, value, 0, high)
        bounds = max(neutral - deviation, low), neutral + deviation
    return None if bounds == (neutral, neutral) else bounds


class ColorJitter(ColorOperator):
    """Change brightness, contrast, saturation and hue by uniform amounts, in a random order.

    Args:
        brightness: The range of the factor: `[low, high]`, or `x` for `[max(0, 1 - x), 1 + x]`.
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: The range of the shift, in turns from -0.5 to 0.5: `[low, high]`, or `x` for `[-x, x]`.
        p, images: See `ImageOperator`.
    """

    def __init__(
        self,
        brightness: Range = None,
        contrast: Range = None,
        saturation: Range = None,
        hue: Range = None,
        *,
        p: float = 1.0,
        images: str | Iterable[str] = ("image",),
    ) -> None:
        super().__init__(p, images)
        self.brightness = _parse_jitter("brightness", brightness, 1, 0, _MAX_FACTOR)
        self.contrast = _parse_jitter("contrast", contrast, 1, 0, _MAX_FACTOR)
        self.saturation = _parse_jitter("saturation", saturation, 1, 0, _MAX_FACTOR)
        self.hue = _parse_jitter("hue", hue, 0, -0.5, 0.5)
        importlib.import_module("ocldata.kernels.jitter")  # Compile now, so that no epoch or forked worker waits.

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        """`factors` are brightness, contrast, saturation and hue, and `order` is a permutation of their indices."""
        is_applied, uniforms = self.draw_uniforms(seeds, 8)
        ranges = [bounds or (1, 1) for bounds in (self.brightness, self.contrast, self.saturation)]
        factors, order = np.empty((len(seeds), 4)), np.empty((len(seeds), 4), np.int64)
        jitter.select_factors(uniforms, np.array([*ranges, self.hue or (0, 0)], np.float64), factors, order)
        return {"is_applied": is_applied, "factors": factors, "order": order}

    def compile_programs(self, parameters: Parameters) -> np.ndarray:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        steps = zip((color.BRIGHTNESS, color.CONTRAST, color.SATURATION, color.HUE), ranges, strict=True)
        opcodes = np.array([opcode if bounds else color.IDENTITY for opcode, bounds in steps])
        return jitter.compile_programs(parameters["is_applied"], parameters["factors"], parameters["order"], opcodes)


class RandomGrayscale(ColorOperator):
    """Replace all channels with the luma. The channel count stays.

    Args:
        p, images: See `ImageOperator`.
    """

    def __init__(self, p: float = 0.1, *, images: str | Iterable[str] = ("image",)) -> None:
        super().__init__(p, images)

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        return {"is_applied": self.draw_uniforms(seeds, 0)[0]}

    def compile_programs(self, parameters: Parameters) -> np.ndarray:
        return create_programs(parameters["is_applied"], color.SATURATION, 0)


class GaussianBlur(ColorOperator):
    """Blur with a Gaussian of uniform standard deviation. The borders are reflected.

    Args:
        kernel_size: An odd side of at most 255, or `[width, height]`.
        sigma: The standard deviation in pixels, or its range `[low, high]`.
        p, images: See `ImageOperator`.
    """

    accepts_any_channels = True

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        sigma: float | Sequence[float] = (0.1, 2.0),
        *,
        p: float = 1.0,
        images: str | Iterable[str] = ("image",),
    ) -> None:
        super().__init__(p, images)
        self.kernel_size = _parse_pair("kernel_size", kernel_size, 1, _MAX_KERNEL_SIZE, Integral)
        self.sigma = _parse_range("sigma", sigma, 0)
        if not all(side % 2 for side in self.kernel_size):
            raise ConfigError(f"'kernel_size' must be odd, not {kernel_size!r}.")
        if not self.sigma[0]:
            raise ConfigError(f"'sigma' must be above zero, not {sigma!r}.")

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        (is_applied, uniforms), (low, high) = self.draw_uniforms(seeds, 1), self.sigma
        return {"is_applied": is_applied, "sigma": low + (high - low) * uniforms[:, 0]}

    def compile_programs(self, parameters: Parameters) -> np.ndarray:
        radii = [side // 2 for side in self.kernel_size]
        return create_programs(parameters["is_applied"], color.BLUR, parameters["sigma"][:, None], radii)


class RandomSolarize(ColorOperator):
    """Invert the values at or above a threshold.

    Args:
        threshold: From 0 to 255.
        p, images: See `ImageOperator`.
    """

    accepts_any_channels = True

    def __init__(self, threshold: float, p: float = 0.5, *, images: str | Iterable[str] = ("image",)) -> None:
        super().__init__(p, images)
        self.threshold = parse_number("threshold", threshold, 0, 255)

    def draw_parameters(self, seeds: np.ndarray) -> Parameters:
        return {"is_applied": self.draw_uniforms(seeds, 0)[0]}

    def compile_programs(self, parameters: Parameters) -> np.ndarray:
        return create_programs(parameters["is_applied"], color.SOLARIZE, self.threshold)
