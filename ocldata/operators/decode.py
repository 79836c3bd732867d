"""The operator that follows every read."""

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.operators.base import Operator


class DecodeOperator(Operator):
    """Decodes all encoded columns."""

    is_deterministic = releases_gil = True
    mutates_input = uses_global_rng = False

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return batch.decode()
