"""The interface between transforms and the loader."""

from ocldata.core.batch import ColumnBatch
from ocldata.core.schema import FieldSpec
from ocldata.operators.base import Expansion, Filter, Operator, Step, Transform, parse_field_names

__all__ = ["ColumnBatch", "Expansion", "FieldSpec", "Filter", "Operator", "Step", "Transform", "parse_field_names"]
