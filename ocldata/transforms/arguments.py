"""Check the numeric arguments of transforms."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from ocldata.errors import ConfigError

type Fill = float | Sequence[float] | Mapping[Any, float | Sequence[float] | None] | None


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def as_list(value: Any) -> list[Any]:
    """Return the items of a sequence, or else a list of `value` alone."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def parse_positive_number(name: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise ConfigError(f"'{name}' must be a number above zero, not {value!r}.")
    return float(value)


def parse_probability(value: Any, name: str = "p") -> float:
    if not (is_number(value) and 0 <= value <= 1):
        raise ConfigError(f"'{name}' must be a probability from 0 to 1, not {value!r}.")
    return float(value)


def parse_number(name: str, value: Any, low: float, high: float = math.inf, kind: Any = Real) -> Any:
    if not (is_number(value) and low <= value <= high and isinstance(value, kind)):
        limits = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ConfigError(f"'{name}' must be {'a number' if kind is Real else 'an integer'} {limits}, not {value!r}.")
    return float(value) if kind is Real else int(value)


def parse_numbers(name: str, value: Any, lengths: Iterable[int] | None = None) -> tuple[float, ...]:
    """Return one number or a sequence of numbers, whose length is among `lengths`, as a tuple."""
    numbers = as_list(value)
    if not numbers or not all(map(is_number, numbers)) or len(numbers) not in (lengths or [len(numbers)]):
        expected = " or ".join(map(str, lengths)) if lengths else "one or more"
        raise ConfigError(f"'{name}' must be {expected} numbers, not {value!r}.")
    return tuple(map(float, numbers))


def parse_bounds(name: str, value: Any, maximum: float = math.inf, allows_zero: bool = True) -> tuple[float, float]:
    pair = as_list(value)
    if len(pair) != 2 or not all(map(is_number, pair)) or not 0 <= pair[0] <= pair[1] <= maximum:
        limit = f" <= {maximum}" if maximum < math.inf else ""
        raise ConfigError(f"'{name}' must be [low, high] with 0 <= low <= high{limit}, not {value!r}.")
    if not (allows_zero or pair[0]):
        raise ConfigError(f"'{name}' must be above zero, not {value!r}.")
    return float(pair[0]), float(pair[1])


def split_fill(fill: Fill, mask_fill: float = 0) -> tuple[Any, Any]:
    """Return the fill values of images and of masks. A mapping's keys are classes of `tv_tensors`, or their names."""
    if not isinstance(fill, Mapping):
        return fill, mask_fill
    values = {getattr(key, "__name__", key): value for key, value in fill.items()}
    if not values.keys() <= {"Image", "Video", "Mask", "BoundingBoxes", "others"}:
        raise ConfigError(f"The keys of 'fill' must be Image, Video, Mask or others, not {list(values)}.")
    default = values.get("others")
    return values.get("Image", values.get("Video", default)), values.get("Mask", mask_fill or default) or 0
