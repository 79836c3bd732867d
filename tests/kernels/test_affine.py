import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from ocldata.core.columns import RaggedColumn
from ocldata.kernels.affine import compute_inverse_matrices, warp_affine


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("has_fill", [False, True])
def test_ragged_clips_match_torchvision(interpolation, channel_count, has_fill):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (1, 5), (2, 2), (3, 3), (40, 61), (57, 32), (64, 64)]
    clips = [rng.integers(0, 256, (2, *size, channel_count), np.uint8) for size in sizes]
    results = [np.empty_like(clip) for clip in clips]
    angle, scale = rng.uniform(-180, 180, len(sizes)), rng.uniform(0.5, 2, len(sizes))
    translate, shear = rng.uniform(-1, 1, (2, len(sizes))), rng.uniform(-30, 30, (2, len(sizes)))
    fill = rng.integers(0, 256, channel_count * has_fill, np.uint8)
    sources, targets = RaggedColumn.from_arrays(clips), RaggedColumn.from_arrays(results).addresses
    matrices, is_bilinear = compute_inverse_matrices(angle, translate, scale, shear), interpolation == "bilinear"

    warp_affine(sources.addresses, sources.shapes, matrices, targets, np.array(sizes), 1, is_bilinear, fill)

    for row, clip in enumerate(clips):
        parameters = (values[..., row].tolist() for values in (angle, translate, scale, shear))
        expected = functional.affine(
            torch.from_numpy(clip).movedim(-1, -3), *parameters, interpolation, fill.tolist() or None
        )
        difference = np.abs(results[row].astype(int) - expected.movedim(-3, -1).numpy())
        assert difference.max() <= 1 if is_bilinear else (difference > 0).mean() < 1e-3
