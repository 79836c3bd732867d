"""The compiler from a dataset's source and transforms to an `ExecutionPlan`."""

from ocldata.execution.plan import ExecutionPlan
from ocldata.planning.compiler import DatasetSpec, Mixture, compile_plan

__all__ = ["DatasetSpec", "ExecutionPlan", "Mixture", "compile_plan"]
