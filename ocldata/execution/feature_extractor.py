"""The training process's side of `ModelFeatures`: the module on its device, and the store of its current weights."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ocldata.cache.features import FeatureStore
from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.cache.references import is_library_code, iterate_references
from ocldata.cache.weights import WeightSnapshot
from ocldata.core.columns import Column, concatenate_columns
from ocldata.core.seeding import preserve_global_generators
from ocldata.execution.calls import call_with_generators, serialize_generator_states
from ocldata.io.cache_location import get_samples_directory
from ocldata.transforms.model_features import ModelFeatures, iterate_weights, set_evaluation_mode

log = logging.getLogger(__name__)

# What a module changes in itself as it runs, such as a counter, is no edit: its fingerprint maps to the earlier one.
_original_fingerprints: dict[str | None, str] = {}


@dataclass(slots=True)
class FeatureRequest:
    """Stands for one sample's features until they are read or computed.

    Args:
        extractor_name: Selects the extractor among those of a mixture.
        slot: The sample and the outcomes of its flips.
        digest: Of the input, or 0 if the entry's key determines the input.
        seed: For a module that draws random numbers.
        inputs: A column that no transform changes.
        row: The sample's row in `inputs`.
    """

    extractor_name: str
    slot: int
    digest: int
    seed: int
    inputs: Column
    row: int

    def __deepcopy__(self, memo: Any) -> FeatureRequest:
        return self


class EntrySpec(NamedTuple):
    """A cache entry, apart from the module. `key` stands for the data and the steps before the module."""

    key: str
    slot_count: int
    label: str


class FeatureExtractor:
    """Only `read_stored` may be called outside the training thread, which alone may use or edit the module.

    Args:
        transform: The module and its options.
        device: Where the module runs. Unless both are on the CPU, a copy runs.
        entry: None if nothing is cached.

    Attributes:
        store: The entry of the current weights.
    """

    def __init__(self, transform: ModelFeatures, device: torch.device, entry: EntrySpec | None) -> None:
        self.transform, self.device, self.entry = copy.copy(transform), device, entry
        self.store: FeatureStore | None = None
        self._model: torch.nn.Module | None = None
        self._fingerprint: str | None = None
        self._weights: WeightSnapshot | None = None
        self._may_change_itself = True
        self._is_random: bool | None = None  # None until the module has run.
        self._generators = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureExtractor, (self.transform, self.device, self.entry)

    def refresh_store(self) -> None:
        """Hash the whole module, and open its entry. It is called before each epoch."""
        fingerprint = compute_model_fingerprint(self.transform.model) if self.entry else None
        if fingerprint is None or fingerprint != self._fingerprint:
            self._fingerprint, self._model, self.store = fingerprint, None, None
        if self.entry and fingerprint and (self.store is None or self.store.has_changed_inputs()):
            key = compute_fingerprint([self.entry.key, fingerprint])
            try:
                if directory := get_samples_directory():
                    self.store = FeatureStore(directory / str(key), self.entry.slot_count, self.entry.label)
            except OSError as error:
                log.warning("The feature cache is off: %s", error)
        self._weights = WeightSnapshot(self.transform.model)

    def check_weights(self) -> None:
        """Stop caching until the next epoch if the weights changed: they may do so in every step."""
        if self._weights is None:
            self.refresh_store()
        elif self._weights.has_changed():
            self._check_fingerprint()
            self._weights = WeightSnapshot(self.transform.model)

    def read_stored(self, requests: Sequence[FeatureRequest]) -> tuple[FeatureStore | None, torch.Tensor | None]:
        """Return the current store, and the features on the CPU if it has all of them, in one shape."""
        slots, digests = _get_keys(requests)
        if (store := self.store) is None or not store.contains_rows(slots).all():
            return store, None
        stacks = store.read_features(slots, digests, self.device.type == "cuda")
        return store, next((stack for indices, stack in stacks if len(indices) == len(slots)), None)

    def extract_rows(self, requests: Sequence[FeatureRequest], device: torch.device) -> list[torch.Tensor]:
        """Return each request's features on `device`. Only misses are computed."""
        self.check_weights()
        if (store := self.store) is None:
            return [row.to(device) for row in self._compute_rows(requests)]
        slots, digests = _get_keys(requests)
        rows: dict[int, torch.Tensor] = {}
        with store.lock_slots(slots[~store.contains_rows(slots)]):
            for indices, stack in store.read_features(slots, digests):
                rows.update(zip(slots[indices].tolist(), stack.to(device), strict=True))
            # By slot, since weighted sampling repeats samples.
            if missing := list({request.slot: request for request in requests if request.slot not in rows}.values()):
                if self._may_change_itself or self.transform.model in self._get_model().modules():
                    self._check_fingerprint()
                computed = self._compute_rows(missing) if self.store else []
                if self.store is None:  # The module was edited, or is random.
                    return self.extract_rows(requests, device)
                store.write_features(*_get_keys(missing), computed)
                rows |= {request.slot: row.to(device) for request, row in zip(missing, computed, strict=True)}
        return [rows[request.slot] for request in requests]

    def _check_fingerprint(self) -> None:
        if self._fingerprint is None or compute_model_fingerprint(self.transform.model) != self._fingerprint:
            self._fingerprint = self._model = self.store = None

    def _get_model(self) -> torch.nn.Module:
        if self._model is None:
            model = self.transform.model
            is_on_cpu = self.device.type == "cpu" and all(weight.is_cpu for weight in iterate_weights(model))
            with torch.inference_mode(False):
                self._model = model if is_on_cpu else copy_to_device(model, self.device)
        return self._model

    def _compute_rows(self, requests: Sequence[FeatureRequest]) -> list[torch.Tensor]:
        call_seeded = partial(call_with_generators, self._generators, self._run_model)
        with preserve_global_generators():
            rows = [] if self._is_random else call_seeded(requests, requests[0].seed)
            if self._is_random:
                rows = [call_seeded([request], request.seed)[0] for request in requests]
        if self.store and self._fingerprint and self._may_change_itself:
            fingerprint = _hash_model(self.transform.model)
            self._may_change_itself = fingerprint != self._fingerprint
            if fingerprint and self._may_change_itself:
                _original_fingerprints[fingerprint] = self._fingerprint
                self._weights = WeightSnapshot(self.transform.model)
        return rows

    def _run_model(self, requests: Sequence[FeatureRequest]) -> list[torch.Tensor]:
        inputs = concatenate_columns([request.inputs.take(np.array([request.row])) for request in requests])
        run = partial(self.transform.compute_rows, self._get_model(), inputs, self.device)
        if self._is_random is not None:
            return run()
        states, rows = serialize_generator_states(self._generators), run()
        has_drawn = serialize_generator_states(self._generators) != states  # Some modules ignore their draws.
        self._is_random = has_drawn and compute_fingerprint(run()) != compute_fingerprint(rows)
        if self._is_random:
            log.warning("The model of ModelFeatures is random in evaluation mode, so it runs on each sample, uncached.")
            self.entry = self.store = self._fingerprint = None
        return rows


def copy_to_device(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Leave `model` where it is. A deep copy is preferred: no edit can reach it, so its results need no check."""
    originals: dict[int, Any] = {}
    with suppress(RuntimeError, TypeError):  # It holds a tensor that is part of a graph, or a lock.
        copied = copy.deepcopy(model, originals)
        # Closures are not copied, so a hook would store its output in the original.
        if not any(id(value) in originals for value in iterate_references(copied, is_library_code)):
            return copied.to(device)
    return _ModuleWithCopiedWeights(model, device)


class _ModuleWithCopiedWeights(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        weights = dict(model.named_parameters()) | dict(model.named_buffers())
        self.model, self.weights = model, {name: weight.detach().to(device) for name, weight in weights.items()}

    def forward(self, inputs: torch.Tensor) -> Any:
        return torch.func.functional_call(self.model, self.weights, inputs)


def compute_model_fingerprint(model: torch.nn.Module) -> str | None:
    """Return a digest of the weights, the code and the attributes, or None if one cannot be serialized."""
    return _original_fingerprints.get(fingerprint := _hash_model(model), fingerprint)


def _hash_model(model: torch.nn.Module) -> str | None:
    with set_evaluation_mode(model):
        return compute_fingerprint(model)


def _get_keys(requests: Sequence[FeatureRequest]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([request.slot for request in requests]), np.array([request.digest for request in requests])
