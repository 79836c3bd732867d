"""Flatten torchvision's `Compose`, to cache its deterministic prefix and to avoid slow copies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from ocldata.kernels.planes import is_rgb, to_planar
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays
from ocldata.transforms.purity import is_pure, is_thread_safe

Function = Callable[[Any], Any]

# By class name. A subclass has another module, and may do anything.
_PREPROCESSING = {"ResizeNearestExact", "OrigCenterCrop", "VideoToTensor"}
_RESIZING = {"Resize", "CenterCrop", "ResizeNearestExact", "OrigCenterCrop"}
_TO_FLOATS = {"ToTensor", "ToDtype", "ConvertImageDtype", "VideoToTensor"}
_TO_PLANES = {"ToImage", "ToTensor"}
_DETERMINISTIC = _RESIZING | _TO_FLOATS | {"ToImage", "ToPureTensor", "PILToTensor", "ToPILImage"}
_DETERMINISTIC |= {"Normalize", "Pad", "Grayscale", "RGB"}
_RANDOM = re.compile("Rand|Aug|Jitter|Gaussian|Elastic|JPEG")
_MAY_HOLD_ARRAYS = (np.ndarray, dict, list, tuple)
_RESAMPLING = {"Resize", "RandomResizedCrop"}
# Here torch resamples bytes in integers. Elsewhere it may go through floats, whose rounding depends on the layout.
_SAME_IN_ANY_LAYOUT = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@dataclass
class CallableSequence:
    transforms: list[Function]

    def __call__(self, value: Any) -> Any:
        return apply_callable(self, value)


def apply_callable(function: Function, value: Any) -> Any:
    """Return `function(value)`. A resize gets the image in channels-last memory, where it is three times as fast."""
    steps = flatten_steps(function)
    # One pixel is contiguous in both memory orders, so torchvision's own choice must be kept.
    may_reorder = not (is_rgb(value) and value.size == 3)
    if count := may_reorder and is_rgb(value) and _count_channels_last_steps(steps):
        value = torch.from_numpy(value).permute(2, 0, 1)
        for step in steps[:count]:
            value = step(value)
        value, steps = value.numpy().transpose(1, 2, 0), [steps[0], *steps[count:]]
    for step in steps:
        name = _get_known_name(step)
        if name in _TO_PLANES:
            value = step(to_planar(value) if may_reorder else value)
        elif name == "ToPILImage" or not (
            name in ("", "Lambda") or isinstance(value, _MAY_HOLD_ARRAYS) or getattr(value, "ndim", 0) > 3
        ):
            value = step(value)
        else:
            with apply_torchvision_to_arrays():
                value = step(value)
    return value


def split_cacheable_prefix(function: Function) -> tuple[CallableSequence | None, CallableSequence | None]:
    """Return the deterministic prefix of a callable that is worth caching, and the remainder."""
    steps = flatten_steps(function)
    known = list(takewhile(lambda step: _get_known_name(step) in _DETERMINISTIC or is_pure(step), steps))
    prefix = steps[: _count_cacheable_steps(known)]
    if len(prefix) < _count_channels_last_steps(steps) and _RESIZING.isdisjoint(map(_get_known_name, prefix)):
        prefix = []  # The decoded image is faster to resize.
    remainder = steps[len(prefix) :]
    return CallableSequence(prefix) if prefix else None, CallableSequence(remainder) if remainder else None


def is_random(function: Function) -> bool:
    """Whether it holds one of torchvision's random steps."""
    return any(_RANDOM.search(_get_known_name(step)) for step in flatten_steps(function))


def _count_cacheable_steps(steps: Sequence[Function]) -> int:
    """A costly representation is stored only if a resize would otherwise be repeated."""
    resized = max((index + 1 for index, step in enumerate(steps) if _get_known_name(step) in _RESIZING), default=0)
    return next((index for index in range(resized, len(steps)) if _is_costly_to_store(steps[index])), len(steps))


def _is_costly_to_store(step: Function) -> bool:
    """Floats take four times the space, and a PIL image takes longer to unpickle than to create."""
    return _get_known_name(step) == "ToPILImage" or (
        _get_known_name(step) in _TO_FLOATS and getattr(step, "dtype", None) != torch.uint8
    )


def _count_channels_last_steps(steps: Sequence[Function]) -> int:
    """Count the steps from a `ToImage` through a resize, with values that do not depend on the layout."""
    if not (_SAME_IN_ANY_LAYOUT and steps and _get_known_name(steps[0]) == "ToImage"):
        return 0
    run = enumerate(takewhile(_ignores_layout, steps[1:]), 2)
    return max((count for count, step in run if _get_known_name(step) in _RESAMPLING), default=0)


def _ignores_layout(step: Any) -> bool:
    name = _get_known_name(step) if type(step).__module__.startswith("torchvision.transforms.v2.") else ""
    return name in _RESAMPLING or name == "CenterCrop" or (name == "ToDtype" and step.dtype == torch.uint8)


def flatten_steps(function: Any) -> list[Function]:
    if type(function) is not CallableSequence and _get_known_name(function) not in ("Compose", "Sequential"):
        return [function]
    parts = function if isinstance(function, torch.nn.Sequential) else function.transforms
    return [step for part in parts for step in flatten_steps(part)]


def _get_known_name(function: Any) -> str:
    """Return the class name of a known callable without hooks, and an empty string for any other."""
    has_hooks = getattr(function, "_forward_hooks", None) or getattr(function, "_forward_pre_hooks", None)
    function_type = type(function)
    known = function_type.__module__.startswith("torchvision.transforms.") or function_type is torch.nn.Sequential
    known = known or (function_type.__name__ in _PREPROCESSING and is_thread_safe(function))
    return function_type.__name__ if known and not has_hooks else ""
