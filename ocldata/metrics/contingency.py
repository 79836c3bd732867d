"""From predictions and ground-truth masks to the contingency tables that all metrics are computed from."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MAX_CHUNK_ELEMENTS = 2**24  # Of resized soft masks. All 24 slots of 64 images at 320 x 320 would take 630 MB.


def compute_segments(masks: Tensor, size: Sequence[int]) -> Tensor:
    """Resize soft masks [...,S,h,w] bilinearly to `size`, then take each pixel's argmax: int64 [...,H,W]."""
    height, width = size
    chunks = masks.detach().flatten(0, -4) if masks.ndim > 3 else masks.detach()[None]
    segments = [
        functional.interpolate(chunk.float(), (height, width), mode="bilinear").max(dim=1).indices
        for chunk in chunks.split(max(1, _MAX_CHUNK_ELEMENTS // max(1, masks.shape[-3] * height * width)))
    ]
    return torch.cat(segments).reshape(*masks.shape[:-3], height, width)


def create_class_masks(objects: Tensor, categories: Tensor) -> Tensor:
    """Merge the instances of each category. Where categories overlap, the pixel goes to the highest category id.

    Args:
        objects: Instance masks, [N,K,H,W] or [N,T,K,H,W].
        categories: Each instance's category id, [N,K]. The id of an empty mask is irrelevant.

    Returns:
        Boolean masks with the shape of `objects`: one per category of the sample, and empty ones as padding.
    """
    if objects.ndim not in (4, 5) or categories.shape != (len(objects), objects.shape[-3]):
        raise ValueError(
            "Expected objects [N,K,H,W] or [N,T,K,H,W] and categories [N,K]; "
            f"got {list(objects.shape)} and {list(categories.shape)}."
        )
    categories = categories.long()
    ranks = (categories[:, :, None] > categories[:, None]).sum(dim=2, dtype=torch.int32) + 1
    labels = objects.new_zeros((*objects.shape[:-3], *objects.shape[-2:]), dtype=torch.int32)
    for mask, rank in zip(objects.unbind(-3), ranks.unbind(1), strict=True):
        labels = labels.maximum((mask != 0) * rank.view(-1, *[1] * (labels.ndim - 1)))
    return labels.unsqueeze(-3) == torch.arange(1, ranks.shape[1] + 1).to(labels)[:, None, None]


def count_intersections(segments: Tensor, objects: Tensor, ignore: Tensor | None = None) -> Tensor:
    """Count each sample's pixels by object and segment: [N,1+K,S], where row 0 is the background.

    Ignored pixels and those of several objects are not counted. The result is float64 on the CPU, since pair counts
    are large. The arguments are those of `SegmentationMetric.update`.
    """
    shape = torch.Size([*objects.shape[:-3], *objects.shape[-2:]])
    is_soft = segments.ndim == objects.ndim and segments.is_floating_point()
    if objects.ndim not in (4, 5) or segments.shape[: -3 if is_soft else -2] != shape[:-2]:
        raise ValueError(
            "Expected segment ids [N,H,W] or float masks [N,S,H,W], and objects [N,K,H,W], each with T after N for "
            f"clips; got {list(segments.shape)} and {list(objects.shape)}."
        )
    if ignore is not None and ignore.shape not in (shape, (*shape[:-2], 1, *shape[-2:])):
        raise ValueError(f"Expected ignore {list(shape)} for objects {list(objects.shape)}; got {list(ignore.shape)}.")
    row_count = 1 + objects.shape[-3]
    if shape.numel() == 0:
        return torch.zeros(len(objects), row_count, 1, dtype=torch.float64)
    segments = compute_segments(segments, shape[-2:]) if is_soft else _resize_ids(segments, shape[-2:])

    labels = objects.new_zeros(shape, dtype=torch.int32)
    is_covered = objects.new_zeros(shape, dtype=torch.bool)
    is_excluded = is_covered.clone() if ignore is None else ignore.reshape(shape) != 0
    for label, mask in enumerate(objects.unbind(-3), start=1):
        is_inside = mask != 0
        is_excluded |= is_covered & is_inside
        is_covered |= is_inside
        labels.masked_fill_(is_inside, label)
    labels.masked_fill_(is_excluded, row_count)

    columns = _compact_ids(segments.flatten(1))
    table_shape = torch.Size([len(objects), row_count + 1, int(columns.max()) + 1])
    rows = torch.arange(len(objects), device=labels.device)[:, None] * table_shape[1] + labels.flatten(1)
    counts = (rows * table_shape[2] + columns).flatten().bincount(minlength=table_shape.numel())
    return counts.view(table_shape)[:, :row_count].cpu().double()


def _resize_ids(ids: Tensor, size: Sequence[int]) -> Tensor:
    """torch's `nearest-exact`, which itself supports no integer dtype but uint8."""
    for axis, length in zip((-2, -1), size, strict=True):
        if ids.shape[axis] != length:
            centers = 2 * torch.arange(length, device=ids.device) + 1
            ids = ids.index_select(axis, centers * ids.shape[axis] // (2 * length))
    return ids


def _compact_ids(ids: Tensor) -> Tensor:
    """Renumber each row from 0 if its ids are negative or sparse. Slot indices need no sort."""
    if not ids.is_floating_point() and (ids := ids.long()).min() >= 0 and ids.max() < 256:
        return ids
    return torch.stack([row.unique(return_inverse=True)[1] for row in ids])
