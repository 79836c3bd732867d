import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocldata.errors import ConfigError, DataError
from ocldata.models.sparse_segmenter import SparseSegmenter
from ocldata.sparse import Conv3d, Grouping, SparseTensor, neighbors, tune, tuning, upsample
from tests.support.clouds import assert_equals_dense, create_random_batch, single_torch_thread  # noqa: F401


@pytest.mark.parametrize(
    ("kernel_size", "stride", "dilation", "padding"),
    [
        (3, 1, 1, (1, 1, 1)),
        (1, 1, 1, (0, 0, 0)),
        (2, 1, 1, (0, 0, 0)),
        (3, 1, 2, (2, 2, 2)),
        (2, 2, 1, (0, 0, 0)),
        (3, 2, 1, (1, 1, 1)),
        (3, 3, 1, (0, 0, 0)),
        (1, 2, 1, (0, 0, 0)),
        ((5, 1, 3), 1, (1, 1, 2), (2, 0, 2)),
        ((3, 4, 2), (1, 2, 3), (2, 1, 1), (2, 1, 0)),
    ],
)
def test_values_and_gradients_equal_dense(kernel_size, stride, dilation, padding):
    layer = Conv3d(3, 2, kernel_size, stride, dilation, bias=True).double()
    assert layer.padding == padding
    assert_equals_dense(layer, create_random_batch())


@pytest.mark.parametrize("sizes", [(1,), (0, 2, 0, 3), (343,)])
def test_single_voxel_empty_and_dense_clouds(sizes, monkeypatch):
    monkeypatch.setattr(neighbors, "_QUERY_CHUNK_SIZE", 1000)
    assert_equals_dense(Conv3d(3, 2).double(), create_random_batch(sizes))


@given(st.lists(st.integers(1, 50)), st.floats(0, 1), st.integers(0, 50))
def test_groups_respect_tolerance_and_threshold(counts, tolerance, threshold):
    counts.sort(reverse=True)
    groups = Grouping(tolerance, threshold).split(counts)
    assert [index for group in groups for index in group] == list(range(len(counts)))
    for group in groups:
        largest, smallest = counts[group[0]], counts[group[-1]]
        assert len(group) == 1 or (largest <= threshold and 1 - smallest / largest <= tolerance + 1e-9)
    assert len(Grouping(1.0, 50).split(counts)) <= 1


@pytest.mark.parametrize("mode", ["hashmap", "grid"])
@pytest.mark.parametrize("geometry", [(3, 1), (3, 2)])
@pytest.mark.parametrize("distance", [10_000, 2**31 - 8])
def test_memory_does_not_depend_on_distance_between_voxels(mode, geometry, distance):
    near = create_random_batch((60,))
    shift = torch.tensor([0, distance, distance, distance], dtype=torch.int32)
    both = SparseTensor(near.F.repeat(2, 1), torch.cat([near.C - shift, near.C + shift]))
    layer = Conv3d(3, 2, *geometry).double()
    layer.kmap_mode = mode
    torch.testing.assert_close(layer(both).F, layer(near).F.repeat(2, 1))


def test_layers_share_kernel_maps():
    first = Conv3d(3, 4).double()(voxels := create_random_batch())
    second = Conv3d(4, 4).double()(first)
    assert second.kernel_maps is voxels.kernel_maps and len(voxels.kernel_maps) == 1
    left, right = (Conv3d(4, 4, size, 2).double()(second) for size in (2, 3))
    assert left.kernel_maps is right.kernel_maps and left.s == (2, 2, 2)


def test_upsample_reads_the_parent():
    fine = create_random_batch()
    coarse = Conv3d(3, 3, 2, (2, 1, 3)).double()(fine)
    assert torch.equal(upsample(coarse.with_feats(coarse.C), fine).F, fine.C // torch.tensor([1, 2, 1, 3]).int())
    with pytest.raises(ConfigError, match="not a downsampling"):
        upsample(coarse, create_random_batch(seed=1))


@pytest.mark.parametrize("stride", [1, 2])
def test_autocast(stride):
    layer, voxels = Conv3d(3, 2, stride=stride, bias=True), create_random_batch(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(voxels).F
    output.sum().backward()
    assert (output.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(output.float(), layer(voxels).F, atol=0.02, rtol=0.02)


def test_second_derivatives():
    layer, voxels = Conv3d(1, 1).double(), create_random_batch((9,), channels=1, side=3)
    layer.grouping = Grouping(1.0, 100)
    assert torch.autograd.gradgradcheck(lambda feats: layer(voxels.with_feats(feats)).F, voxels.F.requires_grad_())


def test_invalid_input_raises():
    layer, voxels = Conv3d(3, 2).double(), create_random_batch()
    for layer.kmap_mode in ("hashmap", "grid"):
        with pytest.raises(DataError, match="twice"):
            layer(voxels.map_tensors(lambda values: values.repeat(2, 1)))
    with pytest.raises(ConfigError, match="sparse_collate"):
        layer(SparseTensor(voxels.F, voxels.C[:, 1:]))
    with pytest.raises(ConfigError, match=r"\[130, 3\], not \[130, 2\]"):
        layer(voxels.with_feats(voxels.F[:, :2]))
    with pytest.raises(ConfigError, match="stride"):
        Conv3d(3, 2, stride=0)


@pytest.fixture
def model():
    return SparseSegmenter(3, 2, widths=(4, 4))


def create_batches(count=2):
    return [{"input": create_random_batch(seed=seed, dtype=torch.float32)} for seed in range(count)]


@pytest.mark.parametrize(("fp16", "mode"), [(False, "hashmap"), (True, "grid")])
def test_tuning_preserves_model_state_and_output(model, tmp_path, fp16, mode):
    model.stem.eval()
    before, stream = copy.deepcopy(model), iter(create_batches(3))
    result = tune(model, stream, 2, enable_fp16=fp16, kmap_mode=mode, save_dir=tmp_path / "new", tune_id="a b")
    assert len(list(stream)) == 1
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(model(create_batches()[0]["input"]), before(create_batches()[0]["input"]))
    saved = json.loads((tmp_path / "new" / "a b").read_text())
    assert saved["version"] == 1 and len(result) == 4
    for name, grouping in result.items():
        layer = model.get_submodule(name)
        assert (layer.grouping, layer.kmap_mode, saved["layers"][name]) == (grouping, mode, grouping._asdict())


@pytest.mark.parametrize("launch_cost", [0, 1000])
def test_search_finds_the_cheapest_grouping(tmp_path, monkeypatch, launch_cost):
    def estimate_cost(layer, voxels, grouping):
        counts = layer.get_kernel_map(voxels).counts
        return sum(launch_cost + counts[group[0]] * len(group) for group in grouping.split(counts))

    monkeypatch.setattr(tuning, "_measure_seconds", estimate_cost)
    tune(layer := Conv3d(3, 2), create_batches(4), save_dir=tmp_path)
    assert len(layer.grouping.split(layer.get_kernel_map(create_batches()[0]["input"]).counts)) == (
        1 if launch_cost else 26
    )


def test_saved_result_is_loaded_only_for_same_model_and_device(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / ".torchsparse" / "temp"
    tune(model, create_batches(1))
    saved = json.loads(path.read_text())
    saved["layers"]["stem.conv"] = {"tolerance": 0.123, "threshold": 7}
    path.write_text(json.dumps(saved))
    tune(same := SparseSegmenter(3, 2, widths=(4, 4)), [])
    assert same.stem.conv.grouping == Grouping(0.123, 7)

    others = [(SparseSegmenter(3, 2, widths=(4, 5)), {}), (same.double(), {}), (model, {"enable_fp16": True})]
    for other, options in others:
        with pytest.raises(ConfigError, match="is empty"):
            tune(other, [], **options)
    for text in (json.dumps({**saved, "devices": ["cuda: other"]}), json.dumps({**saved, "version": 2}), "[]", "{"):
        path.write_text(text)
        assert tune(model, create_batches(1))["stem.conv"] != Grouping(0.123, 7)
        assert json.loads(path.read_text())["devices"] == saved["devices"]


def test_failed_search_restores_the_model(model, tmp_path):
    with pytest.raises(KeyError):
        tune(model, [*create_batches(1), {}], kmap_mode="grid", save_dir=tmp_path)
    assert model.training and model.stem.conv.kmap_mode == "hashmap" and not model.stem.conv._forward_pre_hooks
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "invalid_options",
    [{"tune_id": "../x"}, {"tune_id": ".."}, {"tune_id": "."}, {"n_samples": 0}, {"kmap_mode": "tree"}],
)
def test_invalid_tuning_option_raises_config_error(model, tmp_path, invalid_options):
    with pytest.raises(ConfigError, match=next(iter(invalid_options))):
        tune(model, create_batches(), save_dir=tmp_path / "results", **invalid_options)
