"""The traits that all built-in transforms share."""

from ocldata.operators.base import Operator


class BuiltinOperator(Operator):
    """Runs in threads, leaves its input unchanged, and is deterministic unless it is `random`."""

    mutates_input = False
    uses_global_rng = False
    releases_gil = True

    @property
    def is_deterministic(self) -> bool:  # type: ignore[override]
        return not self.random

    @property
    def accessed_fields(self) -> tuple[str, ...] | None:
        return (*self.fields, "__key__") if "__key__" in self.outputs else self.fields
