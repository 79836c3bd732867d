"""The dtypes and shapes of values, in a few characters."""

from collections.abc import Mapping, Sequence
from typing import Any

_MAX_KEYS = 6


def format_type_and_shape(values: Sequence[Any]) -> tuple[str, str]:
    """For the values of one field. An axis that varies is given as a range: `[1..9, 480, 640]`."""
    shapes = [shape for value in values if (shape := _get_shape(value)) is not None]
    by_rank = [[shape for shape in shapes if len(shape) == rank] for rank in sorted(set(map(len, shapes)))]
    texts = [f"[{', '.join(map(_format_range, zip(*group, strict=True)))}]" for group in by_rank]
    if keys := list(dict.fromkeys(str(key) for value in values if isinstance(value, Mapping) for key in value)):
        texts.append("{" + ", ".join(keys[:_MAX_KEYS] + ["..."] * (len(keys) > _MAX_KEYS)) + "}")
    return " or ".join(dict.fromkeys(map(_format_type, values))), " or ".join(texts)


def _format_type(value: Any) -> str:
    if hasattr(value, "feats"):
        return f"sparse {_format_type(value.feats)}"
    if hasattr(value, "dtype"):
        return str(value.dtype).removeprefix("torch.")
    if isinstance(value, list) and len(type_names := set(map(_format_type, value))) == 1:
        return f"list of {type_names.pop()}"
    return type(value).__name__


def _get_shape(value: Any) -> tuple[int, ...] | None:
    if hasattr(value := getattr(value, "feats", value), "shape"):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, list | tuple | str | bytes) else None


def _format_range(sizes: Sequence[int]) -> str:
    return f"{min(sizes)}..{max(sizes)}" if min(sizes) < max(sizes) else str(sizes[0])
