"""Detects writes to a module's weights, in a small fraction of the time that hashing them takes."""

import operator
from itertools import chain

import numpy as np
import torch

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.core.copying import copy_rows
from ocldata.core.torch_adapter import get_module_registries, get_tensor_version

_COMPARED_BYTES = 64


class WeightSnapshot:
    """Compares the identity, address and version of each weight, and on the CPU its first bytes.

    A write through `.data` changes no version, and reading the values on a GPU would synchronize.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._views = [registry.values() for module in model.modules() for registry in get_module_registries(module)]
        self._members = list(chain.from_iterable(self._views))
        parameters, self._buffers = list(model.parameters()), list(model.buffers())
        self._weights = [weight for weight in parameters + self._buffers if weight.layout == torch.strided]
        self._addresses = list(map(torch.Tensor.data_ptr, self._weights))
        sizes = [min(one.nbytes, _COMPARED_BYTES) * (one.is_cpu and one.is_contiguous()) for one in self._weights]
        self._ranges = np.array(self._addresses, np.int64), np.array(sizes, np.int64)
        self._versioned = [[one for one in group if not one.is_inference()] for group in (parameters, self._buffers)]
        self._versions, self._first_bytes = self._list_versions(), self._read_first_bytes()
        self._buffer_digest = compute_fingerprint(self._buffers)

    def has_changed(self) -> bool:
        members = list(chain.from_iterable(self._views))
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members, strict=True)):
            return True
        if list(map(torch.Tensor.data_ptr, self._weights)) != self._addresses:
            return True
        versions = self._list_versions()
        if versions[0] != self._versions[0] or self._read_first_bytes() != self._first_bytes:
            return True
        # DDP writes the same values to the buffers in every step.
        return versions != self._versions and compute_fingerprint(self._buffers) != self._buffer_digest

    def _list_versions(self) -> list[list[int]]:
        return [list(map(get_tensor_version, group)) for group in self._versioned]

    def _read_first_bytes(self) -> bytes:
        copy_rows(*self._ranges, values := np.empty(self._ranges[1].sum(), np.int8))
        return values.tobytes()
