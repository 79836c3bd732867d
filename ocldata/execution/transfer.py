"""The last step of a batch: materialize it, move it to the model's device, and cast it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ocldata.core.columns import DeferredColumn
from ocldata.core.dtypes import Dtypes, cast_tensor, check_cast
from ocldata.execution.batches import list_tensors, map_leaves
from ocldata.sparse import SparseTensor

Device = torch.device | str | int | None


class PendingTransfer(NamedTuple):
    batch: Any
    ready: torch.cuda.Event | None = None
    tensors: Sequence[torch.Tensor] = ()


def resolve_device(device: Device) -> torch.device:
    """Return the device with its index, since each thread has its own current GPU."""
    device = torch.device("cpu" if device is None else device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


class DeviceTransfer:
    """`start` runs in any thread of the training process, and `finish` in the one that uses the batch."""

    def __init__(self, dtypes: Dtypes, device: torch.device) -> None:
        self.dtypes, self.device = dtypes, device
        self._is_cpu = device.type == "cpu"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceTransfer, (self.dtypes, self.device)

    def start(self, batch: Any) -> PendingTransfer:
        if self._stream is None:
            return PendingTransfer(self.convert_batch(batch))
        with torch.cuda.stream(self._stream):
            batch = self.convert_batch(batch)
        return PendingTransfer(batch, self._stream.record_event(), list_tensors(batch))

    def finish(self, pending: PendingTransfer) -> Any:
        if pending.ready is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(pending.ready)
            # Without this, the side stream could reuse the memory while the model still reads it.
            for tensor in pending.tensors:
                tensor.record_stream(stream)
        return pending.batch

    def convert_batch(self, batch: Any) -> Any:
        if self.dtypes.targets:
            self.dtypes.check_castable(batch)
        return map_leaves(batch, self._convert_value)

    def _convert_value(self, field: str, value: Any) -> Any:
        if type(value) is torch.Tensor and not self.dtypes.targets:
            return self._move_tensor(value)
        if isinstance(value, SparseTensor):
            feats = self._convert_value(field, torch.as_tensor(value.feats))
            return value.map_tensors(
                lambda one: feats if one is value.feats else self._move_tensor(torch.as_tensor(one))
            )
        if isinstance(value, np.ndarray):  # From users' code. It stays an array unless `dtypes` asks for a cast.
            if value.dtype.kind not in "biuf" or not self.dtypes.targets:
                return value
            array, value = value, torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ("C", "W")))
            if self.dtypes.get_target(field, value.dtype) == value.dtype:
                return array
        if isinstance(value, DeferredColumn):
            target = self.dtypes.get_target(field, value.torch_dtype)
            value = value.materialize(self.device, target)
        else:
            target = self.dtypes.get_target(field, value.dtype)
        check_cast(field, value, target)
        return cast_tensor(self._move_tensor(value), target)

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_cpu or not tensor.is_cpu:
            return tensor
        return (tensor.pin_memory() if self._stream else tensor).to(self.device, non_blocking=bool(self._stream))
