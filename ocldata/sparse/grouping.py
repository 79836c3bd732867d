"""Gather, multiply, scatter, with the offsets of a kernel grouped as in TorchSparse (Tang et al., MLSys 2022)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Padding reads zeros from, and adds into, rows past the end. With one row, a GPU's atomic adds would contend.
_PADDING_ROW_COUNT = 64


class Grouping(NamedTuple):
    """Which kernel offsets share a batched matrix product; by default none. It affects speed, not the result.

    Args:
        tolerance: The maximum fraction of an offset's rows that is padding.
        threshold: An offset with more pairs than this is not grouped.
    """

    tolerance: float = 0.0
    threshold: int = 0

    def split(self, counts: list[int]) -> tuple[range, ...]:
        """Partition the offsets' pair counts, which are in descending order, into groups."""
        groups: list[range] = []
        for index, count in enumerate(counts):
            largest = counts[groups[-1].start] if groups else 0
            if 0 < largest <= self.threshold and largest - count <= self.tolerance * largest:
                groups[-1] = range(groups[-1].start, index + 1)
            else:
                groups.append(range(index, index + 1))
        return tuple(groups)


class KernelMap:
    """The (input row, output row) pairs of each offset that has any, in descending order of count.

    `identity_offset` is the offset, if any, that pairs each row with itself and so needs no gathering.
    """

    def __init__(self, pairs: list[Tensor], sizes: tuple[int, int], identity_offset: int | None) -> None:
        offsets = [offset for offset, rows in enumerate(pairs) if rows.shape[1] and offset != identity_offset]
        offsets.sort(key=lambda offset: -pairs[offset].shape[1])
        self.sizes = sizes
        self.has_identity = identity_offset is not None
        self.offsets = pairs[0].new_tensor(offsets if identity_offset is None else [*offsets, identity_offset])
        self.pairs = [pairs[offset] for offset in offsets]
        self.counts = [rows.shape[1] for rows in self.pairs]
        self.padded_pairs: dict[range, Tensor] = {}

    def iterate_groups(self, grouping: Grouping) -> Iterator[tuple[slice, Tensor]]:
        """Each group's slice of `offsets`, and its pairs, with every offset padded to the length of the first."""
        for group in grouping.split(self.counts):
            if group not in self.padded_pairs:
                self.padded_pairs[group] = self._pad_pairs(self.pairs[group.start : group.stop])
            yield slice(group.start, group.stop), self.padded_pairs[group]

    def _pad_pairs(self, pairs: list[Tensor]) -> Tensor:
        longest, shortest = pairs[0].shape[1], pairs[-1].shape[1]
        if longest == shortest:
            return torch.cat(pairs, dim=1) if len(pairs) > 1 else pairs[0]
        padding = torch.arange(longest - shortest, device=pairs[0].device) % _PADDING_ROW_COUNT
        padding = torch.stack([padding + size for size in self.sizes])
        return torch.cat([part for rows in pairs for part in (rows, padding[:, : longest - rows.shape[1]])], dim=1)


class SparseConvolution(torch.autograd.Function):
    """`feats` [N, in] and one matrix [in, out] for each of a map's `offsets` give [M, out].

    Autograd alone would keep every gathered row, and build a gradient of the input's full size for each group.
    """

    @staticmethod
    def forward(ctx: Any, feats: Tensor, matrices: Tensor, kernel_map: KernelMap, grouping: Grouping) -> Tensor:
        ctx.save_for_backward(feats, matrices)
        ctx.kernel_map, ctx.grouping = kernel_map, grouping
        return _propagate_values(feats, matrices, kernel_map, grouping, source=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        feats, matrices = ctx.saved_tensors
        feats_gradient = matrices_gradient = None
        if ctx.needs_input_grad[0]:
            feats_gradient = _propagate_values(gradient, matrices.mT, ctx.kernel_map, ctx.grouping, source=1)
        if ctx.needs_input_grad[1]:
            matrices_gradient = torch.empty_like(matrices)
            inputs, outputs = _append_padding_rows(feats), _append_padding_rows(gradient)
            for group, rows in ctx.kernel_map.iterate_groups(ctx.grouping):
                gathered_inputs = _gather_rows(inputs, rows[0], group)
                matrices_gradient[group] = gathered_inputs.mT @ _gather_rows(outputs, rows[1], group)
            if ctx.kernel_map.has_identity:
                matrices_gradient[-1] = feats.T @ gradient
        return feats_gradient, matrices_gradient, None, None


def _propagate_values(
    values: Tensor, matrices: Tensor, kernel_map: KernelMap, grouping: Grouping, source: int
) -> Tensor:
    """Propagate `values` along the pairs: from inputs to outputs if `source` is 0, and back if it is 1."""
    size = kernel_map.sizes[1 - source]
    values = _append_padding_rows(values)
    dtype = torch.promote_types(values.dtype, torch.float32)  # A running sum in 16 bits would lose precision.
    if kernel_map.has_identity:
        sums = (values @ matrices[-1]).to(dtype)
    else:
        sums = values.new_zeros(size + _PADDING_ROW_COUNT, matrices.shape[2], dtype=dtype)
    for group, rows in kernel_map.iterate_groups(grouping):
        products = _gather_rows(values, rows[source], group) @ matrices[group]
        sums.index_add_(0, rows[1 - source], products.flatten(0, 1).to(dtype))
    # Copied, because autograd forbids changing in place a view that a Function returns.
    return sums[:size].to(values.dtype, copy=True)


def _append_padding_rows(values: Tensor) -> Tensor:
    return pad(values, (0, 0, 0, _PADDING_ROW_COUNT))


def _gather_rows(values: Tensor, rows: Tensor, group: slice) -> Tensor:
    return values.index_select(0, rows).unflatten(0, (group.stop - group.start, -1))
