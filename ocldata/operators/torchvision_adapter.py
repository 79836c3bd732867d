"""Apply torchvision's v2 transforms to numpy arrays, which they would return unchanged.

This is the only module that uses private names of torchvision.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np
import PIL.Image
import torch
lazy from torchvision import tv_tensors
lazy from torchvision.transforms import v2

from ocldata.core.torch_adapter import tree_flatten, tree_map, tree_unflatten
from ocldata.errors import SampleError

_BASE_MODULE = "torchvision.transforms.v2._transform"
_is_enabled = ContextVar("is_torchvision_adapter_enabled", default=False)
_lock = threading.Lock()
_active_count = 0
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def apply_torchvision_to_arrays() -> Iterator[None]:
    """In this thread, let v2 transforms take and return images and clips as `[...,H,W,C]` or `[H,W]` arrays.

    It replaces `v2.Transform.__call__` meanwhile. torch's global hooks would also run on a model in another thread.
    """
    if _is_enabled.get():
        yield
        return
    _update_patch(1)
    try:
        with _is_enabled.set(True):
            yield
    finally:
        _update_patch(-1)


def _update_patch(count_change: int) -> None:
    global _active_count
    with _lock:
        _active_count += count_change
        if (base := getattr(sys.modules.get(_BASE_MODULE), "Transform", None)) is None:
            if _ImportHook not in sys.meta_path:
                sys.meta_path.insert(0, _ImportHook)
        elif _active_count:
            base.__call__ = _call_transform
        elif "__call__" in vars(base):
            del base.__call__


class _ImportHook:
    """Patches v2 if a callable is the first to import it. Importing it in advance would take seconds."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _BASE_MODULE or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader

        def execute_and_patch(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            _update_patch(0)

        loader.exec_module = execute_and_patch
        return spec


def _call_transform(self: Any, *inputs: Any, **options: Any) -> Any:
    call = super(v2.Transform, self).__call__
    if not _is_enabled.get() or not _ignores_arrays(self):
        return call(*inputs, **options)
    leaves, structure = tree_flatten(inputs)
    indices = [index for index, leaf in enumerate(leaves) if _has_decoded_layout(leaf)]
    if not indices or any(_is_torchvision_image(leaf) and not _has_decoded_layout(leaf) for leaf in leaves):
        return call(*inputs, **options)
    name, image = f"v2.{type(self).__name__}", leaves[indices[0]]
    if len(indices) > 1:
        raise SampleError(
            f"{name} got {len(indices)} arrays and cannot tell which is the image: pass it one array,"
            " or wrap them in torchvision.tv_tensors.Image, Mask or BoundingBoxes"
        )
    if image.ndim > 2 and image.shape[-1] > 4:
        raise SampleError(
            f"{name} got a numpy array of shape {list(image.shape)}; expected [H,W] or [...,H,W,C] with at most"
            " 4 channels. Convert any other layout to a [...,C,H,W] tensor first"
        )
    if is_tensor := isinstance(image, torch.Tensor):
        tensor = image.movedim(-1, -3).contiguous()
    else:
        tensor = torch.from_numpy((image[None] if image.ndim == 2 else np.moveaxis(image, -1, -3)).copy())
    leaves[indices[0]] = tv_tensors.Video(tensor) if image.ndim > 3 else tv_tensors.Image(tensor)

    def restore_array(value: Any) -> Any:
        if not _is_torchvision_image(value):
            return value
        if is_tensor:
            return value.as_subclass(torch.Tensor).movedim(-3, -1).contiguous()
        result = np.ascontiguousarray(np.moveaxis(value.detach().numpy(), -3, -1))
        return result[..., 0] if image.ndim == 2 and result.shape[-1] == 1 else result

    return tree_map(restore_array, call(*tree_unflatten(leaves, structure), **options))


def _has_decoded_layout(value: Any) -> bool:
    """Besides arrays: a decoded clip or a batch of decoded images, whose height v2 would take for the channels."""
    if type(value) is torch.Tensor:
        return value.dtype == torch.uint8 and value.ndim > 3 and value.shape[-1] == 3 and value.shape[-3] > 4
    return isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype.kind in "buif"


def _ignores_arrays(transform: Any) -> bool:
    """Whether it transforms image tensors but not arrays. A container or a user's `forward` decides for itself."""
    is_container = isinstance(transform, v2.Compose | v2.RandomApply | v2.RandomChoice | v2.RandomOrder | v2.Identity)
    if is_container or not type(transform).forward.__module__.startswith("torchvision."):
        return False
    types = transform._transformed_types
    return np.ndarray not in types and object not in types and (torch.Tensor in types or tv_tensors.Image in types)


def _is_torchvision_image(value: Any) -> bool:
    is_plain_image = type(value) is torch.Tensor and value.ndim > 2
    return is_plain_image or isinstance(value, tv_tensors.Image | tv_tensors.Video | PIL.Image.Image)
