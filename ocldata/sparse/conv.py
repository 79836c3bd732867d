"""Sparse convolution, and upsampling."""

import itertools
import math
from typing import Any

import torch
from torch import nn

from ocldata.errors import ConfigError
from ocldata.sparse.grouping import Grouping, KernelMap, SparseConvolution
from ocldata.sparse.neighbors import check_kmap_mode, downsample_coords, find_pairs
from ocldata.sparse.tensor import SparseTensor, make_ntuple


class Conv3d(nn.Module):
    """`torch.nn.Conv3d`, with its layout of `weight`, computed only at the sites `floor(coords / stride)`.

    At stride 1 those are the input's sites, in order. The attributes `grouping` and `kmap_mode` affect only speed.

    Args:
        in_channels, out_channels: The number of features per voxel.
        kernel_size, stride, dilation: One integer each, or one per axis.
        bias: Whether to add a learned bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        (self.in_channels,) = _parse_sizes("in_channels", in_channels, 1)
        (self.out_channels,) = _parse_sizes("out_channels", out_channels, 1)
        self.kernel_size = _parse_sizes("kernel_size", kernel_size, 3)
        self.stride = _parse_sizes("stride", stride, 3)
        self.dilation = _parse_sizes("dilation", dilation, 3)
        # Centered, unless the window would then miss input voxels that map to its output site.
        self.padding = tuple(
            step * min((size - 1) // 2, max(size - stride, 0))
            for size, stride, step in zip(self.kernel_size, self.stride, self.dilation, strict=True)
        )
        self.grouping = Grouping()
        self.kmap_mode = "hashmap"
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
        return f"{self.in_channels}, {self.out_channels}, {geometry}, bias={self.bias is not None}"

    def forward(self, input: SparseTensor) -> SparseTensor:
        feats = self.convolve(input, self.grouping)
        if self.bias is not None:
            feats = feats + self.bias.to(feats.dtype)
        if self.stride == (1, 1, 1):
            return input.with_feats(feats)
        coarse = downsample_coords(input, self.stride)
        output = SparseTensor(feats, coarse.coords, [a * b for a, b in zip(input.stride, self.stride, strict=True)])
        output.kernel_maps = coarse.kernel_maps
        return output

    def convolve(self, input: SparseTensor, grouping: Grouping) -> torch.Tensor:
        """The output's features, before the bias."""
        kernel_map = self.get_kernel_map(input)
        feats, matrices = input.feats, self.weight.flatten(2).permute(2, 1, 0).index_select(0, kernel_map.offsets)
        if torch.is_autocast_enabled(feats.device.type) and feats.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(feats.device.type)
            feats, matrices = feats.to(dtype), matrices.to(dtype)
        return SparseConvolution.apply(feats, matrices, kernel_map, grouping)

    def get_kernel_map(self, input: SparseTensor) -> KernelMap:
        """Cached in `input.kernel_maps`, and shared by all layers with the same geometry."""
        self._check_input(input)
        if (key := (self.kernel_size, self.stride, self.dilation, self.kmap_mode)) not in input.kernel_maps:
            axes = [
                range(-padding, size * step - padding, step)
                for size, padding, step in zip(self.kernel_size, self.padding, self.dilation, strict=True)
            ]
            if self.stride == (1, 1, 1):
                sites, anchors, identity_offset = input.coords, None, list(itertools.product(*axes)).index((0, 0, 0))
            else:
                sites, identity_offset = downsample_coords(input, self.stride).coords, None
                anchors = sites.long() * sites.new_tensor([1, *self.stride])
            pairs = find_pairs(input.coords, anchors, axes, self.kmap_mode)
            input.kernel_maps[key] = KernelMap(pairs, (len(input.coords), len(sites)), identity_offset)
        return input.kernel_maps[key]

    def _check_input(self, input: SparseTensor) -> None:
        check_kmap_mode(self.kmap_mode)
        coords = input.coords
        if not isinstance(coords, torch.Tensor) or coords.shape[1:] != (4,) or coords.is_floating_point():
            raise ConfigError(
                "Conv3d needs a batch from sparse_collate, whose coords are an integer tensor of (sample, x, y, z), "
                f"not {coords.dtype} {list(coords.shape)}."
            )
        if input.feats.shape != (len(coords), self.in_channels):
            raise ConfigError(f"Conv3d needs feats {[len(coords), self.in_channels]}, not {list(input.feats.shape)}.")


def upsample(coarse: SparseTensor, fine: SparseTensor) -> SparseTensor:
    """Give each voxel of `fine` the features of its parent voxel in `coarse`."""
    stride = tuple(max(a // b, 1) for a, b in zip(coarse.stride, fine.stride, strict=True))
    coords, parents, _ = downsample_coords(fine, stride)
    if coords is not coarse.coords and not torch.equal(coords, coarse.coords):
        raise ConfigError(f"{coarse} is not a downsampling of {fine}.")
    return fine.with_feats(coarse.feats.index_select(0, parents))


def _parse_sizes(name: str, value: Any, count: int) -> tuple[int, ...]:
    values = make_ntuple(value, count)
    if not all(isinstance(item, int) and item > 0 for item in values):
        raise ConfigError(f"Conv3d's {name} must be positive integers, not {value!r}.")
    return values
