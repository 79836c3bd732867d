"""The kinds of transform, and the traits from which a plan is compiled."""

import inspect
import random
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch, Sample, ensure_writable_arrays
from ocldata.core.reprs import format_constructor_call
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError, format_field_names

_TRAITS = (
    "is_deterministic",
    "mutates_input",
    "uses_global_rng",
    "releases_gil",
    "runs_on_device",
    "adapts_torchvision",
)


class Transform(ABC):
    """Any function from a stream of dicts to another. Nothing is assumed about it, so the loader has no length.

    Attributes:
        fields: The fields to read for it.
        is_batch_transform: Whether it runs after collating, on batches instead of samples.
    """

    fields: tuple[str, ...] = ()
    is_batch_transform: bool = False

    @abstractmethod
    def __call__(self, samples: Iterable[Sample]) -> Iterable[Sample]: ...

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return format_constructor_call(self)


class Operator(Transform):
    """A transform of a `ColumnBatch` in which each row's result depends on that row and its seed alone.

    Implement `apply_batch` and declare the traits that hold; the defaults assume the worst. A subclass that overrides
    a method of a concrete operator does not inherit its traits. Instance attributes are part of the cache key.

    Attributes:
        is_deterministic: The result depends on the input and the attributes alone, so it may be cached.
        random: The result is known to depend on the seed or on the epoch.
        mutates_input: It writes into its input, so it gets copies.
        uses_global_rng: It may draw from the generators of `random`, numpy or torch, or from one that it owns. These
            are then seeded for each row, so it gets one row at a time, and never runs in a worker thread.
        releases_gil: It is thread-safe and spends most of its time outside the GIL, so it runs in threads.
        runs_on_device: As a batch transform, it runs on the loader's device.
        is_worth_caching: Its result takes less time to read than to compute.
        may_write_any_field: It may create or change fields that are not in `outputs`.
        adapts_torchvision: It makes torchvision's v2 transforms accept arrays by itself, so the loader need not.
        completes_read: It computes the source's columns with users' code, and seeds the generators itself. It gets
            whole batches and precedes every scan. Worker processes restart in each epoch, to see edits of that code.
    """

    is_deterministic: bool = False
    random: bool = False
    mutates_input: bool = True
    uses_global_rng: bool = True
    releases_gil: bool = False
    runs_on_device: bool = False
    is_worth_caching: bool = True
    may_write_any_field: bool = False
    adapts_torchvision: bool = False
    completes_read: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        overrides_method = any(inspect.isfunction(getattr(base, name, None)) for base in cls.__bases__
                               for name in vars(cls) if not name.startswith("__"))  # fmt: skip
        if overrides_method and any(issubclass(b, Operator) and not inspect.isabstract(b) for b in cls.__bases__):
            for trait in set(_TRAITS) - vars(cls).keys():
                setattr(cls, trait, getattr(Operator, trait))

    @abstractmethod
    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        """Return a batch with the same rows, usually `batch.with_columns(...)`.

        `seeds` holds a uniform uint64 for each row, which belongs to its sample, the epoch and the transform's key.
        The rows are any non-empty part of a batch. If this raises, it is called again on each row alone, to find the
        sample at fault or because the rows cannot be processed together.
        """

    def apply(self, sample: Sample, seed: int) -> Sample:
        """Transform one sample."""
        (result,) = self.apply_batch(ColumnBatch.from_samples([sample]), np.array([seed], np.uint64))
        return ensure_writable_arrays(result)

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.check_fields(sample)
            yield self.apply(dict(sample), random.getrandbits(64) if self.random else 0)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """The fields that every sample must have. They are checked before the operator runs."""
        return self.fields

    @property
    def outputs(self) -> tuple[str, ...]:
        """The fields that it creates, changes or removes, including `__key__` if it renames samples."""
        return self.fields

    @property
    def accessed_fields(self) -> tuple[str, ...] | None:
        """The only fields whose values it looks at, or None if that is unknown."""
        return None

    def refresh_traits(self) -> None:
        """Derive the traits again from attributes that a user may have edited. It is called before each epoch."""

    def infer_schema(self, schema: Schema) -> Schema:
        """Return the schema of the output. By default only the roles of `outputs` are known."""
        outputs = (field for field in self.outputs if field != "__key__")
        return schema | {field: FieldSpec(role=schema.get(field, FieldSpec()).role) for field in outputs}

    def fuse(self, following: Operator) -> Operator | None:
        """Return one operator with the result of this one and the next, if that saves work.

        Its `apply_batch` gets `seeds` of shape `[fused transforms, rows]`, so that fusion changes no draw.
        """
        return None

    def split_deterministic_prefix(self) -> tuple[Operator, Operator | None] | None:
        """If it is not deterministic but starts with work that is, return that work and the remainder."""
        return None

    def check_fields(self, present: Collection[str]) -> None:
        for field in self.required_fields:
            if field not in present:
                raise SampleError(f"field '{field}' is missing; the sample has: {format_field_names(present)}")


class Step(Operator):
    """An operator that is written for one sample: implement `apply`."""

    @abstractmethod
    def apply(self, sample: Sample, seed: int) -> Sample:
        """Transform one sample. The dict may be changed and returned; its arrays only if `mutates_input`.

        `seed` is a uniform 64-bit integer that belongs to this sample, the epoch and the transform's key.
        """

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return ColumnBatch.from_samples(list(map(self.apply, batch, seeds.tolist(), strict=True)), batch.sample_ids)


class Expansion(Operator):
    """One sample in, several out. The count depends on a shape alone, so the loader keeps its length.

    Attributes:
        shuffle_buffer_size: The minimum number of output samples that are shuffled together.
        fixed_count: The number of outputs, if it is known without the sample.
    """

    shuffle_buffer_size: int = 1000
    fixed_count: int | None = None

    @abstractmethod
    def count(self, shape: tuple[int, ...]) -> int:
        """Return the number of outputs, in every epoch, for a sample whose first field has this shape."""

    @abstractmethod
    def split(self, sample: Sample, epoch: int) -> list[Sample]:
        """Return new dicts with keys of their own. They may share values and be views of the input."""

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return ColumnBatch.from_samples(list(self(batch)))

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.check_fields(sample)
            yield from self.split(sample, 0)


class Filter(Operator):
    """Keep the samples for which `predicate(*values)` is true.

    Args:
        predicate: A deterministic function. It is evaluated on all samples when the loader is made.
        fields: The fields whose values it gets.
    """

    def __init__(self, predicate: Callable[..., Any], fields: str | Iterable[str]) -> None:
        if not callable(predicate):
            raise ConfigError(f"Filter needs a callable, not {predicate!r}.")
        self.predicate = predicate
        self.fields = parse_field_names(fields)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    def keeps(self, sample: Sample) -> bool:
        return bool(self.predicate(*[sample[field] for field in self.fields]))

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return batch.take(np.flatnonzero(list(map(self.keeps, batch))))

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.check_fields(sample)
            if self.keeps(sample):
                yield sample


def parse_field_names(fields: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return one name, several or none as a tuple."""
    is_single = isinstance(fields, str) or not isinstance(fields, Iterable | None)
    names: Any = (fields,) if is_single else tuple(fields or ())
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"Field names must be strings, not {names!r}.")
    return names
