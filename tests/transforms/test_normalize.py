import pickle

import numpy as np
import pytest
import torch

from ocldata import transforms as T
from ocldata.core.columns import concatenate_columns
from ocldata.errors import SampleError

CPU = torch.device("cpu")
SEEDS = np.uint64([[0, 2**64 - 1, 1], [0, 0, 0]])  # The first and the last row are flipped.


def normalize(images):
    operator = T.RandomHorizontalFlip(masks="mask").fuse(T.Normalize(mean=0.25))
    return operator.apply_batch(T.ColumnBatch({"image": images, "mask": [x[..., :1] for x in images]}), SEEDS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(6, 20, 3), (2, 6, 7, 3), (6, 7, 1), (6, 7, 4)])
def test_fused_flip_matches_numpy(shape, dtype):
    images = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, *shape), dtype)
    flipped = np.stack([np.flip(images[0], -2), images[1], np.flip(images[2], -2)])
    result = normalize(images)
    rows = torch.stack(list(result["image"]))
    np.testing.assert_allclose(rows, np.moveaxis((flipped / np.iinfo(dtype).max - 0.25) / 0.5, -1, -3), atol=1e-6)
    np.testing.assert_array_equal(result["mask"].to_numpy(), flipped[..., :1])
    if dtype == np.uint8:
        assert torch.equal(result["image"].materialize(CPU), rows)
        assert torch.equal(result["image"]._materialize_with_torch(CPU), rows)


def test_ragged_column_supports_pickle_take_and_concatenate():
    column = normalize([np.random.default_rng(0).integers(0, 256, (50, w, 3), np.uint8) for w in (50, 60, 50)])["image"]
    data = pickle.dumps(column)
    assert len(data) < 1.2 * 50 * 160 * 3
    both = concatenate_columns([column, pickle.loads(data)])
    assert torch.equal(both.take(np.array([5, 0])).materialize(CPU), torch.stack(list(column)[::-2]))
    assert not both.is_uniform
    with pytest.raises(SampleError, match="one shape"):
        both.materialize(CPU)
