"""Transforms that call users' functions."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Operator, Step, parse_field_names
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays
from ocldata.transforms.composed import apply_callable, flatten_steps, is_random, split_cacheable_prefix
from ocldata.transforms.purity import is_pure, is_thread_safe


class _CallableStep(Step):
    """A step whose traits follow from the declarations on its functions."""

    def __init__(self, batch_transform: bool, pure: bool, on_device: bool) -> None:
        for function in self._list_functions():
            if not callable(function):
                raise ConfigError(f"{type(self).__name__} needs a callable, not {function!r}.")
        if on_device and not batch_transform:
            raise ConfigError(f"{type(self).__name__}: 'on_device' requires batch_transform: true.")
        self.is_batch_transform, self.runs_on_device = batch_transform, on_device
        self.is_declared_pure = pure
        self.refresh_traits()

    @abstractmethod
    def _list_functions(self) -> list[Any]: ...

    def refresh_traits(self) -> None:
        functions = self._list_functions()
        self.pure = self.is_declared_pure or all(map(is_pure, functions))
        self.thread_safe = self.pure and all(is_thread_safe(step) for f in functions for step in flatten_steps(f))

    adapts_torchvision = True
    # Properties, so that a subclass that overrides a method does not inherit them.
    is_deterministic = property(lambda self: self.pure)  # type: ignore[assignment]
    uses_global_rng = property(lambda self: not self.pure)  # type: ignore[assignment]
    mutates_input = property(lambda self: not self.thread_safe)  # type: ignore[assignment]
    releases_gil = property(lambda self: self.thread_safe)  # type: ignore[assignment]

    def infer_schema(self, schema: Schema) -> Schema:
        fields = [*schema, *self.fields] if self.may_write_any_field else self.fields
        return schema | {field: FieldSpec(role=schema.get(field, FieldSpec()).role) for field in fields}


class SimpleTransform(_CallableStep):
    """Apply one callable per field.

    Args:
        transforms: The callable for each field. None is skipped.
        batch_transform: Run on collated batches instead of samples.
        pure: Declare all callables deterministic.
        on_device: Run a batch transform on the loader's device.
    """

    def __init__(
        self,
        transforms: Mapping[str, Callable[[Any], Any] | None],
        batch_transform: bool = False,
        *,
        pure: bool = False,
        on_device: bool = False,
    ) -> None:
        if not isinstance(transforms, Mapping):
            raise ConfigError(f"SimpleTransform needs a mapping from fields to callables, not {transforms!r}.")
        self.transforms = {field: function for field, function in transforms.items() if function is not None}
        super().__init__(batch_transform, pure, on_device)

    def _list_functions(self) -> list[Any]:
        return list(self.transforms.values())

    def refresh_traits(self) -> None:
        super().refresh_traits()
        self.fields = parse_field_names(self.transforms)
        self.random = not self.pure and any(map(is_random, self.transforms.values()))

    @property
    def accessed_fields(self) -> tuple[str, ...]:
        return self.fields

    def apply(self, sample: Sample, seed: int) -> Sample:
        for field, function in self.transforms.items():
            try:
                sample[field] = apply_callable(function, sample[field])
            except Exception as error:
                error.add_note(f"in field '{field}'")
                raise
        return sample

    def split_deterministic_prefix(self) -> tuple[Operator, Operator | None] | None:
        if type(self) is not SimpleTransform or self.pure or self.is_batch_transform:
            return None
        parts = {field: split_cacheable_prefix(function) for field, function in self.transforms.items()}
        prefix = SimpleTransform({field: first for field, (first, _) in parts.items()}, pure=True)
        remainder = SimpleTransform({field: second for field, (_, second) in parts.items()})
        return (prefix, remainder if remainder.fields else None) if prefix.fields else None


class Map(_CallableStep):
    """Apply a function from a dict to a dict.

    Args:
        transform: The function.
        fields: The fields to read for it. A sample may lack them.
        batch_transform: Run on collated batches instead of samples.
        pure: Declare the function deterministic.
        on_device: Run a batch transform on the loader's device.
    """

    may_write_any_field = True

    def __init__(
        self,
        transform: Callable[[Sample], Sample],
        fields: str | Iterable[str] = (),
        batch_transform: bool = False,
        *,
        pure: bool = False,
        on_device: bool = False,
    ) -> None:
        self.transform = transform
        self.fields = parse_field_names(fields)
        super().__init__(batch_transform, pure, on_device)

    def _list_functions(self) -> list[Any]:
        return [self.transform]

    @property
    def required_fields(self) -> tuple[str, ...]:
        return ()

    def apply(self, sample: Sample, seed: int) -> Sample:
        with apply_torchvision_to_arrays():
            result = self.transform(sample)
        if not isinstance(result, Mapping):
            raise SampleError(f"the function returned {type(result).__name__}, not a dict")
        return dict(result)
