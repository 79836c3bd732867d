"""Optical flow as MOVi stores it."""

from collections.abc import Iterable

import numpy as np

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.layouts import as_numbers, create_layout_error


class DequantizeFlow(BuiltinOperator, Step):
    """uint16 to float32 in pixels. 0 and 65535 are the two ends of `FIELD_range` in the sample's metadata.

    Args:
        flows: The quantized fields.
        metadata: The field that holds their ranges.
    """

    def __init__(self, flows: str | Iterable[str] = "forward_flow", metadata: str = "metadata") -> None:
        self.flows, self.metadata = parse_field_names(flows), metadata
        self.fields = parse_field_names([*self.flows, metadata])

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.flows

    def infer_schema(self, schema: Schema) -> Schema:
        shapes = {field: schema.get(field, FieldSpec()).shape for field in self.flows}
        return schema | {field: FieldSpec(np.dtype(np.float32), shape, "flow") for field, shape in shapes.items()}

    def apply(self, sample: Sample, seed: int) -> Sample:
        for field in self.flows:
            flow = as_numbers(field, sample[field])
            if flow.dtype != np.uint16:
                raise create_layout_error(field, flow, "flow quantized to uint16")
            try:
                low, high = map(float, sample[self.metadata][f"{field}_range"])
            except LookupError, TypeError, ValueError:
                raise SampleError(f"field '{self.metadata}' needs '{field}_range' as [low, high]") from None
            sample[field] = flow * np.float32((high - low) / 65535) + np.float32(low)
        return sample
