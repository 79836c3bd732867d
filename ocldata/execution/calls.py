"""One call of a transform: its seeds, its private copy of the input, and the context of its errors."""

import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ocldata.cache.fingerprints import MAX_REFERENCES
from ocldata.cache.references import iterate_references
from ocldata.core.batch import Sample, copy_sample, copy_value, ensure_writable_arrays
from ocldata.core.seeding import (
    GLOBAL_GENERATORS,
    compute_splitmix64,
    get_generator_state,
    is_generator,
    preserve_global_generators,
    seed_generator,
    seed_global_generators,
    set_generator_state,
)
from ocldata.errors import OcldataError
from ocldata.operators.base import Filter
from ocldata.operators.chain import Node
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays

_MAX_SCANS, _SCAN_BUDGET = 32, 5000  # Scans for new generators, and the references that they may visit in total.

_owned_generators: WeakKeyDictionary[Node, tuple[list[Any], int]] = WeakKeyDictionary()  # With the scans left.
_user_code_lock = threading.RLock()


def call_transform(node: Node, sample: Sample, seed: int, epoch: int) -> list[Sample]:
    """Return the outputs of an indexable transform for one sample or collated batch."""
    operator = node.transform
    operator.check_fields(sample)

    def compute_outputs(sample: Sample) -> list[Sample]:
        if node.is_expansion:
            return operator.split(sample, epoch)
        if isinstance(operator, Filter):
            return [sample] * operator.keeps(sample)
        result = operator.apply(sample, seed)
        return [_match_cached_layout(result) if operator.is_deterministic and isinstance(result, dict) else result]

    if not operator.mutates_input and node.runs_in_threads:
        return compute_outputs(sample)
    if operator.mutates_input:  # The outputs of an expansion share their values.
        sample = copy_sample(sample) if node.depth else ensure_writable_arrays(sample)
    with nullcontext() if operator.adapts_torchvision else apply_torchvision_to_arrays():
        return call_seeded(node, compute_outputs, sample, seed) if node.uses_global_rng else compute_outputs(sample)


def call_seeded(node: Node, function: Callable[[Any], Any], value: Any, seed: int) -> Any:
    """Return `function(value)`, with the global generators and those that the node's transform owns seeded."""
    if node not in _owned_generators:
        reference_count = sum(1 for _ in islice(iterate_references(node.transform), _SCAN_BUDGET))
        _owned_generators[node] = find_generators(node.transform), min(_SCAN_BUDGET // reference_count, _MAX_SCANS)
    generators, scan_count = _owned_generators[node]
    if scan_count:  # An early call may create a generator. Its draws were then not seeded, so it is repeated.
        try:
            result = call_with_generators(generators, function, _copy_arrays(value), seed)
        finally:
            _owned_generators[node] = (found := find_generators(node.transform)), scan_count - 1
        if len(found) == len(generators):
            return result
        generators = found
    return call_with_generators(generators, function, value, seed)


def call_with_generators(generators: list[Any], function: Callable[[Any], Any], value: Any, seed: int) -> Any:
    """Return `function(value)`, with the global generators and `generators` seeded. The latter are then restored."""
    states = list(map(get_generator_state, generators))
    seed_global_generators(seed)
    for position, generator in enumerate(generators):
        seed_generator(generator, int(compute_splitmix64(np.uint64(seed), np.uint64(position))))
    try:
        return function(value)
    finally:  # The training loop may draw from them too.
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)


def find_generators(value: Any, is_leaf: Callable[[Any], bool] = is_generator) -> list[Any]:
    """Return the random generators that `value` refers to, other than the global ones."""
    found = filter(is_generator, islice(iterate_references(value, is_leaf), MAX_REFERENCES))
    return list({id(one): one for one in found if one not in GLOBAL_GENERATORS}.values())


def serialize_generator_states(generators: list[Any]) -> list[bytes]:
    """Return a value that changes with each draw from a global generator or from one of `generators`."""
    states = map(get_generator_state, [*GLOBAL_GENERATORS, *generators])
    return [state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state) for state in states]


@contextmanager
def isolate_rng_and_threads() -> Iterator[None]:
    """Run users' code in the training thread as it would run in a worker process."""
    with serialize_user_code(), preserve_global_generators():
        yield


@contextmanager
def serialize_user_code() -> Iterator[None]:
    """For code that is not known to be thread-safe. torch gets one thread, since its sums depend on their number."""
    with _user_code_lock:
        if (thread_count := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if thread_count > 1:
                torch.set_num_threads(thread_count)


def format_exception_summary(error: Exception) -> str:
    """Return an error as one line. One from users' code includes its location, since no traceback may be shown."""
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, OcldataError):
        return f"{error}{notes}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}{notes} ({frame.filename}, line {frame.lineno}): {error}"


def _copy_arrays(value: Any) -> Any:
    if type(value) is list:
        return list(map(_copy_arrays, value))
    if type(value) is dict:
        return {key: _copy_arrays(item) for key, item in value.items()}
    return copy_value(value) if isinstance(value, np.ndarray | torch.Tensor) else value


def _match_cached_layout(sample: Sample) -> Sample:
    """As the cache returns it: tensors are C-contiguous, on which float sums depend, and fields share no memory."""
    result, addresses = dict(sample), set()
    for field, value in sample.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # `contiguous` would drop torchvision's subclasses.
            value = value if value.is_contiguous() else value.clone(memory_format=torch.contiguous_format)
            address = value.untyped_storage().data_ptr()
        elif isinstance(value, np.ndarray):
            address = id(value.base if isinstance(value.base, np.ndarray) else value)
        else:
            continue
        result[field] = copy_value(value) if address in addresses else value
        addresses.add(address)
    return result


def _reset_lock() -> None:
    global _user_code_lock
    _user_code_lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
# For spawned workers. torch would share the state as a temporary tensor, which is freed before they start.
ForkingPickler.register(torch.Generator, lambda generator: (pickle.loads, (pickle.dumps(generator),)))
