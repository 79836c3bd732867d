"""The checks that every image transform must pass, with torchvision v2 as the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from ocldata.core.batch import ColumnBatch, copy_sample
from ocldata.operators.base import Operator

type Reference = Callable[[dict[str, Any], np.ndarray], dict[str, Any]]
"""Maps a sample of tv_tensors and its seed (uint64 `[1]`) to torchvision's result for the parameters of that seed."""

SHAPES = {
    "dense": [(24, 40, 3)],
    "ragged": [(37, 21, 3), (16, 67, 3), (1, 1, 3)],
    "gray": [(19, 35, 1)],
    "clip": [(3, 18, 23, 3)],
    "1x1": [(1, 1, 3)],
}
"""For each case, the image shapes that the rows of its batch cycle through."""


def create_seeds(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64)


def create_sample(shape: Sequence[int], seed: int = 0) -> dict[str, np.ndarray]:
    """Return an `image` of noise with a value range per frame and channel, a `mask` `[...,H,W,1]` and `boxes`."""
    rng, (*frames, height, width, channels) = np.random.default_rng(seed), shape
    low, high = (rng.uniform(start, start + 100, (*frames, 1, 1, channels)) for start in (-20, 175))
    corners = np.sort(rng.uniform(0, (width, height), (4, 2, 2)), axis=1)
    return {
        "image": rng.uniform(low, high, shape).clip(0, 255).astype(np.uint8),
        "mask": rng.integers(1, 9, (*frames, height, width, 1), np.uint8),
        "boxes": corners.reshape(4, 4).astype(np.float32),
    }


def to_torchvision(sample: dict[str, np.ndarray]) -> dict[str, Any]:
    image, mask = (torch.from_numpy(np.moveaxis(sample[field], -1, -3).copy()) for field in ("image", "mask"))
    return {
        "image": (tv_tensors.Image if image.ndim == 3 else tv_tensors.Video)(image),
        "mask": tv_tensors.Mask(mask),
        "boxes": tv_tensors.BoundingBoxes(sample["boxes"].copy(), format="XYXY", canvas_size=image.shape[-2:]),
    }


def from_torchvision(sample: dict[str, Any]) -> dict[str, np.ndarray]:
    return {field: np.asarray(value if field == "boxes" else value.movedim(-3, -1)) for field, value in sample.items()}


def apply_to_samples(transform: Operator, samples: Sequence[dict[str, Any]], seeds: np.ndarray) -> list[dict[str, Any]]:
    return list(transform.apply_batch(ColumnBatch.from_samples(samples), seeds))


def check_transform(
    transform: Operator,
    reference: Reference,
    *,
    tolerance: float = 2,
    max_mismatch_fraction: float = 0,
    row_count: int = 6,
    shapes: dict[str, Any] = SHAPES,
) -> None:
    """Check values for equal parameters, that the input is unchanged, and independence of the batch's composition.

    Args:
        transform: An operator on any of the fields `image`, `mask` and `boxes`. It must not change those it omits.
        reference: torchvision's result. Only the fields in `transform.fields` are read from it.
        tolerance: The maximum difference of image values. Masks must be equal, and boxes within 0.01 pixels.
        max_mismatch_fraction: The fraction of image and mask values that may exceed it, for ties in nearest sampling.
        row_count: The number of rows in each case.
        shapes: The cases.
    """
    for case_index, (case, image_shapes) in enumerate(shapes.items()):
        seeds = create_seeds(row_count, case_index)
        samples = [create_sample(image_shapes[row % len(image_shapes)], row) for row in range(row_count)]
        originals = list(map(copy_sample, samples))
        results = apply_to_samples(transform, samples, seeds)
        np.testing.assert_equal(samples, originals, f"{case}: the input was modified")
        reordered = apply_to_samples(transform, samples[::-2], seeds[::-2].copy())
        np.testing.assert_equal(reordered, results[::-2], f"{case}: a row depends on the other rows")
        for row, (sample, result) in enumerate(zip(samples, results, strict=True)):
            seed = seeds[row : row + 1]
            np.testing.assert_equal(apply_to_samples(transform, [sample], seed), [result], f"{case}: row {row} alone")
            expected = from_torchvision(reference(to_torchvision(sample), seed))
            for field, limit in {"image": tolerance, "mask": 0, "boxes": 0.01}.items():
                actual, target = np.asarray(result[field]), (expected if field in transform.fields else sample)[field]
                context = f"{case}, row {row}, field '{field}'"
                assert (actual.shape, actual.dtype) == (target.shape, target.dtype), context
                errors = np.abs(actual.astype(np.float64) - target)
                max_fraction = 0 if field == "boxes" else max_mismatch_fraction
                assert (errors > limit).mean() <= max_fraction, f"{context}: errors up to {errors.max()}"


def assert_same_distribution(actual: Any, expected: Any) -> None:
    """Two-sample Kolmogorov-Smirnov test on each column of `[draws, ...]` values, at a significance of 1e-4."""
    actual, expected = (np.sort(np.reshape(values, (len(values), -1)), axis=0) for values in (actual, expected))
    limit = 2.23 * np.sqrt(1 / len(actual) + 1 / len(expected))
    for index, columns in enumerate(zip(actual.T, expected.T, strict=True)):
        first, second = (np.searchsorted(column, np.concatenate(columns), "right") / len(column) for column in columns)
        distance = np.abs(first - second).max()
        assert distance < limit, f"column {index}: the distributions are {distance:.3f} apart; the limit is {limit:.3f}"


def check_distribution(
    transform: Operator,
    reference: Callable[[dict[str, Any]], dict[str, Any]],
    measure: Callable[[dict[str, np.ndarray]], Any] = lambda sample: sample["image"][::5, ::5],
    *,
    draw_count: int = 500,
    shape: Sequence[int] = (12, 16, 3),
) -> None:
    """Compare the distributions of `measure(output)` over draws on one sample. `reference` is a v2 transform."""
    sample = create_sample(shape)
    results = apply_to_samples(transform, [sample] * draw_count, create_seeds(draw_count))
    inputs = {field: value for field, value in to_torchvision(sample).items() if field in transform.fields}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        expected = [measure(from_torchvision(reference(inputs))) for _ in range(draw_count)]
    assert_same_distribution(list(map(measure, results)), expected)
