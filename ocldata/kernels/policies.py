"""Run programs that mix the operations of `kernels.color` with affine warps, one image at a time."""

import math
from typing import Any

import numpy as np
from numba import boolean, float64, int64, uint8, uint64, void

from ocldata.core.jit import kernel, readonly
from ocldata.kernels import color
from ocldata.kernels.affine import warp_frame
from ocldata.kernels.color import IDENTITY, INSTRUCTION_SIZE, run_programs
from ocldata.kernels.random_windows import draw_uniforms

SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(-1, -6, -1)
"""The opcodes of warps are negative. Their arguments are a slope, pixels, and counterclockwise degrees."""

_BLENDS = color.BRIGHTNESS, color.SATURATION, color.CONTRAST, color.SHARPNESS
_SIGNED = SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE, *_BLENDS
_OPCODES = *_SIGNED, color.POSTERIZE, color.SOLARIZE, color.AUTOCONTRAST, color.EQUALIZE, IDENTITY
"""In the order of `transforms.policies.OPERATIONS`."""

_MATRIX = readonly(int64, 2, "A")


@kernel(void(readonly(uint64, 1, "A"), float64, int64, boolean[::1], int64[:, :, ::1]), holds_gil=True)
def draw_steps(seeds: np.ndarray, p: float, bin_count: int, is_applied: np.ndarray, steps: np.ndarray) -> None:
    """Fill `is_applied`, and `steps` [3,rows,steps] with operations, magnitude bins and signs."""
    uniforms = draw_uniforms(seeds, 1 + 3 * steps.shape[2])
    for row in range(len(seeds)):
        is_applied[row] = uniforms[row, 0] < p
        for step in range(steps.shape[2]):
            steps[0, row, step] = operation = int(uniforms[row, 3 * step + 1] * len(_OPCODES))
            steps[1, row, step] = int(uniforms[row, 3 * step + 2] * bin_count)
            steps[2, row, step] = -1 if operation < len(_SIGNED) and uniforms[row, 3 * step + 3] < 0.5 else 1


@kernel(
    float64[:, :, ::1](readonly(boolean, 1, "A"), *[_MATRIX] * 4, readonly(float64, 2), readonly(float64, 2)),
    holds_gil=True,
)
def compile_policies(
    is_applied: Any, operations: Any, bins: Any, signs: Any, shapes: Any, magnitudes: Any, translations: Any
) -> np.ndarray:
    """Return programs for images of `shapes`. A row of `translations` holds an image side, and its pixels by bin."""
    programs = np.zeros((len(shapes), operations.shape[1], INSTRUCTION_SIZE))
    for row in range(len(shapes)):
        for step in range(operations.shape[1] if is_applied[row] else 0):
            opcode, magnitude = _OPCODES[operations[row, step]], magnitudes[operations[row, step], bins[row, step]]
            for table in range(len(translations) if opcode in (TRANSLATE_X, TRANSLATE_Y) else 0):
                if translations[table, 0] == shapes[row, -2 if opcode == TRANSLATE_X else -3]:
                    magnitude = translations[table, 1 + bins[row, step]]
            # The factor of a blend is 1 + its magnitude.
            programs[row, step, 0], programs[row, step, 1] = opcode, magnitude * signs[row, step] + (opcode in _BLENDS)
    return programs


@kernel()
def _fill_matrix(matrix: np.ndarray, opcode: float, argument: float, height: int, width: int) -> None:
    """Write a matrix of `kernels.affine`. Shears keep the top left corner fixed."""
    matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5] = 1, 0, 0, 0, 1, 0
    if opcode == SHEAR_X:
        matrix[1], matrix[2] = argument, argument * height / 2
    elif opcode == SHEAR_Y:
        matrix[3], matrix[5] = argument, argument * width / 2
    elif opcode == ROTATE:
        cosine, sine = math.cos(math.radians(argument)), math.sin(math.radians(argument))
        matrix[0], matrix[1], matrix[3], matrix[4] = cosine, -sine, sine, cosine
    else:
        matrix[2 if opcode == TRANSLATE_X else 5] = -argument


@kernel(void(readonly(int64), readonly(int64, 2), readonly(float64, 3), readonly(int64), boolean, readonly(uint8)))
def run_policies(
    sources: np.ndarray,
    shapes: np.ndarray,
    programs: np.ndarray,
    targets: np.ndarray,
    is_bilinear: bool,
    fill: np.ndarray,
) -> None:
    """As `run_programs`, but each row needs an instruction that is not `IDENTITY`. For `fill`, see `warp_frame`."""
    addresses, matrix, instruction = np.empty(2, np.int64), np.empty(6), np.zeros((1, 1, INSTRUCTION_SIZE))
    for row in range(len(sources)):
        height, width, depth = shapes[row, -3], shapes[row, -2], shapes[row, -1]
        size, warp_count = shapes[row].prod(), 0
        for step in range(programs.shape[1]):
            warp_count += programs[row, step, 0] < 0
        scratch, source = np.empty(size + 1, np.uint8), sources[row]
        for step in range(programs.shape[1]):
            opcode, argument = programs[row, step, 0], programs[row, step, 1]
            if opcode == IDENTITY:
                continue
            warp_count -= opcode < 0
            # A warp cannot run in place, so the buffers alternate, and the last one writes to the row's target.
            target = np.int64(scratch.ctypes.data) if warp_count % 2 else targets[row]
            if opcode < 0:
                _fill_matrix(matrix, opcode, argument, height, width)
                for at in range(0, size, height * width * depth):
                    warp_frame(source + at, height, width, depth, target + at, height, width, matrix, is_bilinear, fill)
            else:
                addresses[0], addresses[1] = source, target
                instruction[0, 0, 0], instruction[0, 0, 1] = opcode, argument
                run_programs(addresses[:1], shapes[row : row + 1], instruction, addresses[1:])
            source = target
        scratch[size] = 0  # numba frees an array after its last use, and an address is no use.
