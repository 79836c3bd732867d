"""Image sizes and windows, by torchvision's rules."""

from typing import Any, NamedTuple

from ocldata.errors import ConfigError
from ocldata.options import check_count
from ocldata.transforms.arguments import as_list

Size = tuple[int, int]
"""Height and width."""


class Window(NamedTuple):
    """A rectangle of pixels. It may exceed the image."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def create_centered(cls, size: Size, image_size: Size) -> Window:
        top, left = (
            round((outer - inner) / 2) if outer >= inner else -((inner - outer) // 2)
            for outer, inner in zip(image_size, size, strict=True)
        )
        return cls(top, left, *size)


def _parse_sides(size: Any) -> list[int]:
    if len(sides := as_list(size)) not in (1, 2):
        raise ConfigError(f"'size' must be one number or [height, width], not {size!r}.")
    return [check_count("size", side) for side in sides]


def parse_crop_size(size: Any) -> Size:
    """Check the argument of a crop: one number is a square."""
    sides = _parse_sides(size)
    return sides[0], sides[-1]


def parse_resize_arguments(size: Any, max_size: Any) -> tuple[int | Size, int | None]:
    """Check the arguments of a resize: one number is the shorter side, and `max_size` limits the longer."""
    sides = _parse_sides(size)
    if max_size is not None:
        max_size = check_count("max_size", max_size)
        if len(sides) == 2 or max_size <= sides[0]:
            raise ConfigError(f"'max_size' ({max_size}) needs 'size' to be one smaller number, not {size!r}.")
    return (sides[0] if len(sides) == 1 else (sides[0], sides[1])), max_size


def compute_resized_size(image_size: Size, size: int | Size, max_size: int | None) -> Size:
    if not isinstance(size, int):
        return size
    short, long = size, int(size * max(image_size) / min(image_size))
    if max_size is not None and long > max_size:
        short, long = max(1, int(max_size * short / long)), max_size
    return (long, short) if image_size[1] <= image_size[0] else (short, long)
