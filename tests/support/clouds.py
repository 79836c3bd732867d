"""Point clouds for tests, and a dense reference for the sparse convolution."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ocldata.sparse import Grouping, SparseTensor, sparse_collate

GROUPINGS = [Grouping(), Grouping(0.0, 2**31), Grouping(0.3, 40), Grouping(0.5, 2**31), Grouping(1.0, 2**31)]


@pytest.fixture(autouse=True)
def single_torch_thread():
    """On a busy machine, intra-op threads make thousands of small operations wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def create_random_batch(sizes=(90, 40), channels=3, side=7, seed=0, dtype=torch.float64):
    """Unsorted voxels around the origin."""
    rng = np.random.default_rng(seed)
    clouds = []
    for size in sizes:
        cells = np.stack(np.unravel_index(rng.permutation(side**3)[:size], [side] * 3), axis=1) - side // 2
        clouds.append(SparseTensor(torch.tensor(rng.normal(size=(size, channels)), dtype=dtype), cells.astype("i4")))
    return sparse_collate(clouds)


def compute_dense_conv(layer, voxels, sites):
    """The output of torch's conv3d at `sites`."""
    shift = 12  # Divisible by every stride in the tests.
    stride = sites.new_tensor(layer.stride)
    sample, x, y, z = (voxels.C + voxels.C.new_tensor([0, shift, shift, shift])).long().T
    dense = voxels.F.new_zeros(int(sample.max()) + 1, *[shift + 10] * 3, layer.in_channels)
    dense = dense.index_put((sample, x, y, z), voxels.F).movedim(-1, 1)
    result = functional.conv3d(dense, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation)
    return result.movedim(1, -1)[(sites[:, 0].long(), *(sites[:, 1:] + shift // stride).long().T)]


def assert_equals_dense(layer, voxels):
    """Sites, values and gradients, for every grouping and both kinds of kernel map."""
    voxels.F.requires_grad_()
    expected_sites = voxels.C // voxels.C.new_tensor([1, *layer.stride])
    sites = expected_sites if layer.stride == (1, 1, 1) else expected_sites.unique(dim=0)
    expected = compute_dense_conv(layer, voxels, sites)
    inputs, output_gradient = [voxels.F, *layer.parameters()], torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, inputs, output_gradient)
    for layer.kmap_mode in ("hashmap", "grid"):
        for layer.grouping in GROUPINGS:
            output = layer(voxels)
            assert torch.equal(output.C, sites)
            torch.testing.assert_close(output.F, expected)
            torch.testing.assert_close(torch.autograd.grad(output.F, inputs, output_gradient), gradients)


def create_labeled_cloud(index, size=None):
    """A shard's members: road below, building above, and a few unlabelled points, with SemanticKITTI's ids."""
    rng = np.random.default_rng(index)
    points = rng.uniform(-1, 1, (200 + 7 * index if size is None else size, 4)).astype(np.float32)
    labels = np.where(points[:, 2] < 0, 40, 50).astype(np.uint16)
    labels[::17] = 0
    return {"points.npy": points, "labels.npy": labels}
