import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from omegaconf import OmegaConf
from pytorch_lightning.utilities import move_data_to_device

from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.sparse import SparseTensor, make_ntuple, sparse_collate, sparse_collate_fn, sparse_quantize


def assert_quantizes_as_unique(points, size):
    cells = np.floor(np.asarray(points, np.float64) / np.asarray(size, np.float64)).astype(np.int32)
    expected = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    result = sparse_quantize(points, size, return_index=True, return_inverse=True)
    assert isinstance(result, list)
    for actual_array, expected_array in zip(result, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@given(
    arrays(
        st.sampled_from(["f4", "f8"]), st.tuples(st.integers(1, 60), st.just(3)), elements=st.floats(-4, 4, width=32)
    ),
    st.sampled_from([1, 0.1, 0.3, (0.5, 2, 0.05), 1e-5, 1e-8]),
)
def test_quantize_equals_unique(points, size):
    assert_quantizes_as_unique(points, size)


@pytest.mark.parametrize("bits", [(19, 19, 19), (20, 19, 19), (20, 20, 19), (32, 26, 0), (0, 0, 32), (32, 32, 32)])
def test_wide_coordinate_ranges_do_not_merge_voxels(bits):
    half = np.array([2**width // 2 for width in bits])
    sides = np.random.default_rng(0).integers(2, size=(30, 3))
    assert_quantizes_as_unique(np.where(sides, -half, np.maximum(half - 1, 0)), 1)


def test_a_cloud_with_far_outliers_keeps_its_first_points():
    points = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)
    points[[7, 4000]] = [[2e8, -2e8, 2e8], [-2e8, 2e8, -2e8]]
    assert_quantizes_as_unique(points, 0.1)
    assert_quantizes_as_unique(points, (0.1, 1e3, 1e3))


@pytest.mark.parametrize("size", [0.05, 0.001, 0.2, (0.1, 0.1, 0.4)])
def test_real_sweep(shared_data, size):
    assert_quantizes_as_unique(np.fromfile(shared_data / "lidar/000000.bin", np.float32).reshape(-1, 4)[:, :3], size)


def test_quantize_accepts_any_layout_and_dtype():
    points = np.random.default_rng(0).uniform(-9, 9, (50, 3))
    points.flags.writeable = False
    for other in (points[::-2], np.asfortranarray(points), points.astype(">f4"), points.astype("f2"), points.tolist()):
        assert_quantizes_as_unique(other, 0.7)
    assert_quantizes_as_unique(torch.tensor(points), OmegaConf.create([1, 2, 3]))


def test_quantize_returns_requested_outputs():
    points = [[1.5, 0, 0], [-0.5, 0, 0], [1.2, 0, 0]]
    assert sparse_quantize(points).tolist() == [[-1, 0, 0], [1, 0, 0]]
    assert sparse_quantize(points, return_index=True)[1].tolist() == [1, 0]
    assert sparse_quantize(points, return_inverse=True)[1].tolist() == [1, 0, 1]
    for empty in ([], np.empty((0, 3))):
        result = sparse_quantize(empty, return_index=True, return_inverse=True)
        assert [part.shape for part in result] == [(0, 3), (0,), (0,)]


@pytest.mark.parametrize("row", [0, 2, 4])
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "finite"), (-np.inf, "finite"), (2.0**31, "int32"), (-(2.0**31) - 1, "int32")]
)
def test_non_finite_or_overflowing_point_raises_sample_error(row, value, message):
    points = np.arange(15.0).reshape(5, 3)
    points[row, 1] = value
    with pytest.raises(SampleError, match=f"Point {row}.*{message}"):
        sparse_quantize(points)


def test_invalid_voxel_size_or_shape_raises():
    for size in (0, -1, np.nan, np.inf, (1, 0, 1), (1, 1), "0.1"):
        with pytest.raises(ConfigError):
            sparse_quantize(np.zeros((1, 3)), size)
    with pytest.raises(SampleError, match=r"\[5, 4\]"):
        sparse_quantize(np.zeros((5, 4)))


def test_make_ntuple():
    for value in (2, np.int64(2), torch.tensor(2), [2, 2, 2], torch.tensor([[2, 2, 2]]), OmegaConf.create([2, 2, 2])):
        assert [(type(item), item) for item in make_ntuple(value, ndim=3)] == [(int, 2)] * 3
    assert make_ntuple(0.5, 2) == (0.5, 0.5)
    for invalid in ([1, 2], "abc", None, [1, None, 2]):
        with pytest.raises(ConfigError, match="3 numbers"):
            make_ntuple(invalid, 3)


def create_cloud(size, stride=1):
    return SparseTensor(np.full((size, 2), size, np.float32), np.full((size, 3), -size, np.int32), stride)


def test_collate_adds_sample_indices_without_mutating_inputs():
    duck_typed = SimpleNamespace(feats=torch.full((1, 2), 1.0), coords=torch.full((1, 3), -1).int(), stride=(2, 2, 2))
    clouds = [create_cloud(2, 2), create_cloud(0, 2), duck_typed]
    clouds[0].F.flags.writeable = False
    batch = sparse_collate(clouds)
    assert batch.C.tolist() == [[0, -2, -2, -2]] * 2 + [[2, -1, -1, -1]]
    assert (batch.F[:, 0].tolist(), batch.s, batch.C.dtype) == ([2, 2, 1], (2, 2, 2), torch.int32)
    assert torch.equal(sparse_collate(clouds, batch_last=True).C, batch.C.roll(-1, 1))
    assert isinstance(clouds[0].C, np.ndarray) and clouds[0].C.shape == (2, 3)


def test_sample_indices_do_not_overflow_narrow_coords():
    assert sparse_collate([SparseTensor(np.ones((1, 1)), np.ones((1, 3), np.uint8))] * 300).C[-1, 0] == 299


def test_collate_fn_recurses_into_dicts():
    samples = [
        {"in": {"cloud": create_cloud(n), "pose": np.eye(2)}, "t": torch.ones(3), "n": n, "k": str(n)} for n in (1, 2)
    ]
    batch = sparse_collate_fn(samples)
    assert batch["in"]["cloud"].C[:, 0].tolist() == [0, 1, 1]
    assert (batch["in"]["pose"].shape, batch["t"].shape) == ((2, 2, 2), (2, 3))
    assert (batch["n"], batch["k"]) == ([1, 2], ["1", "2"])
    assert sparse_collate_fn([1, 2]) == [1, 2]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": create_cloud(1)}, {"x": create_cloud(1, stride=2)}, "strides differ"),
        ({"x": create_cloud(1)}, {"x": create_cloud(1).with_feats(np.ones((1, 5)))}, "feature shapes differ"),
        ({"x": np.ones(2)}, {"x": np.ones(3)}, "shapes differ"),
        ({}, {"x": 1}, "only some"),
        ({"x": create_cloud(1)}, {"x": None}, "types differ"),
    ],
)
def test_collate_errors_name_the_field(first, second, message):
    with pytest.raises(DataError, match=f"'in.x'.*{message}"):
        sparse_collate_fn([{"in": first}, {"in": second}])


def test_copies_and_moves_drop_kernel_maps():
    batch = sparse_collate([create_cloud(2, stride=2)])
    batch.kernel_maps["stale"] = object()
    for other in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), batch.cpu(), batch.detach()):
        assert torch.equal(other.F, batch.F) and torch.equal(other.C, batch.C)
        assert (other.s, other.kernel_maps) == ((2, 2, 2), {})
    moved = move_data_to_device({"input": batch}, torch.device("meta"))["input"]
    assert moved.F.is_meta and moved.C.is_meta and not batch.F.is_meta
    assert (batch.half().F.dtype, batch.half().C.dtype) == (torch.float16, torch.int32)
    assert batch.map_tensors(lambda values: values[:0]).C.shape == (0, 4)
    batch.C = batch.C * 2
    assert not batch.kernel_maps


def test_addition_needs_equal_coords():
    assert (create_cloud(2) + create_cloud(2)).F.tolist() == [[4, 4]] * 2
    with pytest.raises(ConfigError, match="coords"):
        create_cloud(1) + SparseTensor(np.ones((1, 2)), np.ones((1, 3), np.int32))
