"""A frozen module as a transform. `planning/passes/features.py` decides where it runs and what is cached."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DeferredColumn
from ocldata.core.dtypes import NUMPY_DTYPES
from ocldata.core.parallel import is_starting_workers
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, DataError, format_suggestion, is_resource_error
from ocldata.operators.base import parse_field_names
from ocldata.transforms.builtin import BuiltinOperator

_DTYPES = ("float16", "bfloat16", "float32", "float64")


class ModelFeatures(BuiltinOperator):
    """Add a frozen module's output. A loader runs it on whole batches, on its device, and caches the results.

    The cache holds each outcome of the flips before it. After any other random step, the module runs on every batch.
    A module whose result is random runs on each sample every time, with that sample's seed.

    Args:
        model: Maps a batch of `input_field` to a tensor whose first axis is the sample, or to a Hugging Face output,
            whose `last_hidden_state` is taken. It runs in evaluation mode, without gradients and without autocast.
        input_field: The module's input. Floats are cast to the dtype of its parameters.
        output_field: Receives the features. It may be `input_field`.
        dtype: The dtype in which floats are cached and delivered: `float16`, `bfloat16`, `float32` or `float64`.
        per_frame: Give the module the frames of clips `[B, T, ...]` as one batch `[B * T, ...]`.
    """

    is_worth_caching = False  # In the sample cache, which workers fill.

    def __init__(
        self,
        model: torch.nn.Module,
        input_field: str = "image",
        output_field: str = "features",
        dtype: str | torch.dtype = "float16",
        *,
        per_frame: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ConfigError(f"ModelFeatures needs a torch.nn.Module as 'model', not a {type(model).__name__}.")
        self.model, self.per_frame = model, per_frame
        self.input_field, self.output_field = parse_field_names([input_field, output_field])
        self.dtype = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        if self.dtype not in _DTYPES:
            raise ConfigError(f"'dtype' cannot be {dtype!r}. {format_suggestion(self.dtype, _DTYPES)}")
        self.refresh_traits()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": None} if is_starting_workers.get() else vars(self)

    def refresh_traits(self) -> None:
        self.fields = (self.input_field,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output_field,)

    def infer_schema(self, schema: Schema) -> Schema:
        return schema | {self.output_field: FieldSpec(NUMPY_DTYPES.get(getattr(torch, self.dtype)))}

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        device = next((weight.device for weight in iterate_weights(self.model)), torch.device("cpu"))
        rows = self.compute_rows(self.model, batch[self.input_field], device)
        return batch.with_columns({self.output_field: [row.cpu() for row in rows]})

    def compute_rows(self, model: torch.nn.Module, inputs: Column, device: torch.device) -> list[torch.Tensor]:
        """Return each row's features, on `device`. `model` is called once for each shape among `inputs`."""
        if isinstance(inputs, DeferredColumn) and inputs.is_uniform:
            return list(self.compute_features(model, inputs.materialize(device).to(device)))
        tensors, groups = list(map(self._convert_input, inputs)), defaultdict(list)
        for index, tensor in enumerate(tensors):
            groups[tensor.shape, tensor.dtype].append(index)
        for indices in groups.values():
            features = self.compute_features(model, torch.stack([tensors[index] for index in indices]).to(device))
            for index, row in zip(indices, features, strict=True):
                tensors[index] = row
        return tensors

    def compute_features(self, model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        if not self.per_frame:
            return self._cast_output(self._call_model(model, inputs))
        return self._cast_output(self._call_model(model, inputs.flatten(0, 1))).unflatten(0, inputs.shape[:2])

    def _convert_input(self, value: Any) -> torch.Tensor:
        try:
            return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))
        except TypeError, ValueError:
            raise DataError(f"field '{self.input_field}' holds {type(value).__name__}; expected an array") from None

    def _call_model(self, model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.is_floating_point():  # Lightning's `bf16-true` converts a module that the LightningModule shares.
            dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
            inputs = inputs.to(dtypes.pop()) if len(dtypes) == 1 else inputs
        with set_evaluation_mode(model), torch.autocast(inputs.device.type, enabled=False), torch.no_grad():
            try:
                output = model(inputs)
            except Exception as error:
                if is_resource_error(error):
                    raise
                advice = " If it takes images, set per_frame: true." * (inputs.ndim == 5 and not self.per_frame)
                raise DataError(
                    f"The model failed on field '{self.input_field}', {inputs.dtype} {list(inputs.shape)}."
                    f"{advice} {type(error).__name__}: {error}"
                ) from error
        output = output.get("last_hidden_state", output) if isinstance(output, Mapping) else output
        if not isinstance(output, torch.Tensor) or output.shape[:1] != inputs.shape[:1]:
            found = f"shape {list(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
            raise ConfigError(
                f"The model returned {found}; expected a tensor [{len(inputs)}, ...], or a mapping with one as"
                " 'last_hidden_state'. Wrap it in a module that selects the features."
            )
        return output.detach().as_subclass(torch.Tensor)

    def _cast_output(self, output: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, self.dtype) if output.is_floating_point() else output.dtype
        features = output.to(dtype, memory_format=torch.contiguous_format, copy=True)
        if output.dtype == torch.float16 and not output.isfinite().all():
            raise DataError("The model computes in float16, and returned inf or NaN. Convert it with `model.float()`.")
        if dtype == torch.float16 and (overflows := features.isinf() & output.isfinite()).any():
            raise DataError(
                f"Field '{self.output_field}' would hold {output[overflows][0].item():.6g}, which overflows float16."
                " Give ModelFeatures dtype: bfloat16 or float32."
            )
        return features


def iterate_weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    return chain(model.parameters(), model.buffers())


@contextmanager
def set_evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    """Clear each submodule's `training`, and restore it afterwards. `train(True)` would set it on all of them."""
    training = [module for module in model.modules() if getattr(module, "training", False)]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
