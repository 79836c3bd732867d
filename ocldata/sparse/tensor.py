"""Features at the occupied cells of a grid."""

from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any, Self

import numpy as np
import torch

from ocldata.errors import ConfigError


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    """A tuple of `ndim` Python numbers, from one number or from a list, tuple, array or tensor of that many."""
    values = x.tolist() if isinstance(x, torch.Tensor | np.ndarray | np.generic) else x
    if isinstance(values, Number):
        return (values,) * ndim
    items = np.array(list(values), object).ravel().tolist() if isinstance(values, Iterable) else []
    items = [item.item() if isinstance(item, torch.Tensor | np.generic) else item for item in items]
    if len(items) != ndim or not all(isinstance(item, Number) for item in items):
        raise ConfigError(f"Expected one number or {ndim} numbers, not {x!r}.")
    return tuple(items)


def as_tensor(values: Any) -> torch.Tensor:
    """A tensor that shares an array's memory where torch can, and is a copy elsewhere."""
    if isinstance(values, torch.Tensor):
        return values
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


class SparseTensor:
    """Features at integer coordinates. `F`, `C` and `s` are torchsparse's names for the three arguments.

    Args:
        feats: An array or tensor, [N, ...].
        coords: An array or tensor: [N, 3] for one cloud, or [N, 4] (sample, x, y, z) for a batch.
        stride: The downsampling factor relative to the input: one integer, or one per axis.
    """

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        if len(feats) != len(coords):
            raise ConfigError(f"A SparseTensor has {len(feats)} rows of feats but {len(coords)} rows of coords.")
        self.feats = feats
        self.coords = coords
        self.stride: tuple[int, ...] = make_ntuple(stride, 3)

    @property
    def coords(self) -> Any:
        return self._coords

    @coords.setter
    def coords(self, coords: Any) -> None:
        self._coords = coords
        self.kernel_maps: dict[Any, Any] = {}  # Cached by convolutions, and valid for these coordinates only.

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    C = coords

    @property
    def s(self) -> tuple[int, ...]:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    def with_feats(self, feats: Any) -> SparseTensor:
        """Other features at the same coordinates. Kernel maps are shared."""
        other = SparseTensor(feats, self.coords, self.stride)
        other.kernel_maps = self.kernel_maps
        return other

    def map_tensors(self, function: Callable[[Any], Any]) -> Self:
        """A copy with `function` applied to the features and to the coordinates, without kernel maps."""
        return type(self)(function(self.feats), function(self.coords), self.stride)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """A copy on another device. A dtype in place of the device converts the features only."""
        if isinstance(device, torch.dtype):
            return type(self)(as_tensor(self.feats).to(device), self.coords, self.stride)
        return self.map_tensors(lambda values: as_tensor(values).to(device, non_blocking=non_blocking))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def half(self) -> Self:
        return self.to(torch.float16)

    def detach(self) -> Self:
        return self.map_tensors(lambda values: as_tensor(values).detach())

    def pin_memory(self) -> Self:
        return self.map_tensors(lambda values: as_tensor(values).pin_memory())

    def __add__(self, other: SparseTensor) -> SparseTensor:
        if other.coords is not self.coords and not torch.equal(as_tensor(self.coords), as_tensor(other.coords)):
            raise ConfigError("Sparse tensors can be added only where their coords are equal.")
        return self.with_feats(self.feats + other.feats)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.feats, self.coords, self.stride)

    def __repr__(self) -> str:
        shapes = f"feats={list(self.feats.shape)}, coords={list(self.coords.shape)}"
        return f"{type(self).__name__}({shapes}, stride={self.stride})"


class InverseMap(SparseTensor):
    """For each point, in `feats`, the row of its voxel. Collating offsets them to the rows of the batch."""
