"""Digests of transforms: cache keys, and the detection of edits between epochs."""

import marshal
import math
import os
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from ocldata.cache import references
from ocldata.core.dtypes import view_tensor_bytes

MAX_REFERENCES = 200_000  # A closure can reach a whole program, for example through a Trainer.
_MAX_COMPARED_ELEMENTS = 2**24
_SCALAR_TYPES = (*references.SCALAR_TYPES, references.BackReference, references.Opaque)
_ARRAY_TYPES = (np.ndarray, torch.Tensor)


def compute_fingerprint(value: Any) -> str | None:
    """Return a digest of the parameters and code of `value`, or None if a part cannot be serialized."""
    digest = xxhash.xxh3_128(_compute_code_version())
    for reference in references.iterate_references(value):
        if isinstance(reference, references.Opaque) and reference.is_required:
            return None
        _update_digest(digest, reference)
    return digest.hexdigest()


def compute_state_digest(value: Any) -> str:
    """Return a digest that changes when `value` is edited in this process, in bounded time."""
    digest, tokens = xxhash.xxh3_128(), list[Any]()  # Tokens are hashed in one call. A tuple stands for an object.
    for reference in references.iterate_references(value, references.is_library_code):
        if (kind := type(reference)) in references.PRIMITIVE_TYPES:
            tokens.append(reference)
        elif isinstance(reference, type | FunctionType):
            tokens.append((str(reference.__module__), reference.__qualname__))
        else:
            has_no_state = issubclass(kind, ModuleType) or tokens[-1:] == [(references.Opaque.__qualname__, 0)]
            tokens.append((kind.__qualname__, id(reference) if has_no_state else 0))
            if issubclass(kind, _ARRAY_TYPES) and math.prod(reference.shape) > _MAX_COMPARED_ELEMENTS:
                tokens.append(id(reference))  # It may be a mapped file that is larger than memory.
                _update_digest(digest, reference[:: -(-len(reference) // 16)][..., :4096])
            elif issubclass(kind, _ARRAY_TYPES + _SCALAR_TYPES):
                _update_digest(digest, reference)
        if len(tokens) > MAX_REFERENCES:
            return os.urandom(16).hex()
    digest.update(marshal.dumps(tokens, 2))
    return digest.hexdigest()


def _update_digest(digest: xxhash.xxh3_128, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.layout != torch.strided else value
        digest.update(f"{value.dtype} {value.shape}".encode())
        digest.update(b"" if value.is_meta else view_tensor_bytes(dense.cpu()))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(f"{value.dtype} {value.shape}".encode())
        digest.update(value.tobytes())
    elif isinstance(value, bytes):
        digest.update(b"%d:%b" % (len(value), value))
    else:
        has_value = isinstance(value, _SCALAR_TYPES)
        digest.update(f"{type(value).__qualname__} {ascii(value) if has_value else ''};".encode())


@cache
def _compute_code_version() -> bytes:
    digest = xxhash.xxh3_128()
    for path in sorted(references.PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    for file in references.LIBRARY_FILES:
        digest.update(references.get_file_version(file).encode())
    return digest.digest()
