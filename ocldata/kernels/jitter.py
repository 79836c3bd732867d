"""The parameters and programs of `ColorJitter`. Each numpy call would hold the GIL as long as one of these loops."""

import numpy as np
from numba import boolean, float64, int64, void

from ocldata.core.jit import kernel, readonly
from ocldata.kernels.color import INSTRUCTION_SIZE


@kernel(void(readonly(float64, 2, "A"), readonly(float64, 2), float64[:, ::1], int64[:, ::1]), holds_gil=True)
def select_factors(uniforms: np.ndarray, ranges: np.ndarray, factors: np.ndarray, order: np.ndarray) -> None:
    """Fill `factors` from each row's first four numbers in [0, 1), and `order` with the argsort of its last four."""
    for row in range(len(uniforms)):
        for step in range(4):
            factors[row, step] = ranges[step, 0] + (ranges[step, 1] - ranges[step, 0]) * uniforms[row, step]
            rank = 0
            for other in range(4):
                rank += (uniforms[row, 4 + other], other) < (uniforms[row, 4 + step], step)
            order[row, rank] = step


@kernel(
    float64[:, :, ::1](readonly(boolean, 1, "A"), readonly(float64, 2), readonly(int64, 2), readonly(int64)),
    holds_gil=True,
)
def compile_programs(is_applied: np.ndarray, factors: np.ndarray, order: np.ndarray, opcodes: np.ndarray) -> np.ndarray:
    programs = np.zeros((len(order), 4, INSTRUCTION_SIZE))
    for row in range(len(order)):
        for step in range(4 if is_applied[row] else 0):
            programs[row, step, 0], programs[row, step, 1] = opcodes[order[row, step]], factors[row, order[row, step]]
    return programs
