import copy
import json

import pytest
import pytorch_lightning as pl
import torch

from ocldata.models import SparseSegmenter
from ocldata.sparse import Conv3d, Grouping, InverseMap, SparseTensor, sparse_collate, sparse_collate_fn, tune
from ocldata.transforms import RemapLabels, Voxelize
from tests.support.clouds import assert_equals_dense, create_labeled_cloud, create_random_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def create_labeled_batch(sizes):
    clouds = [create_labeled_cloud(index, size) for index, size in enumerate(sizes)]
    samples = [{"points": cloud["points.npy"], "labels": cloud["labels.npy"]} for cloud in clouds]
    return sparse_collate_fn(list(Voxelize(0.25, labels="labels")(RemapLabels({0: -1, 40: 0, 50: 1})(samples))))


@pytest.mark.parametrize("geometry", [(3, 1, 1), (1, 1, 1), (2, 1, 1), (3, 1, 2), (2, 2, 1), ((3, 4, 2), (1, 2, 3), 1)])
def test_values_and_gradients_equal_dense(geometry):
    assert_equals_dense(Conv3d(3, 2, *geometry, bias=True).double().cuda(), create_random_batch().cuda())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("stride", [1, 2])
def test_autocast(dtype, stride):
    layer, voxels = Conv3d(3, 8, stride=stride, bias=True).cuda(), create_random_batch(dtype=torch.float32).cuda()
    layer.grouping = Grouping(0.5, 2**31)
    with torch.autocast("cuda", dtype):
        output = layer(voxels).F
    output.sum().backward()
    assert (output.dtype, layer.weight.grad.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(output.float(), layer(voxels).F, atol=0.02, rtol=0.02)


def test_distant_clouds_match_cpu_result():
    near = create_random_batch((60,))
    shift = torch.tensor([0, 2**30, 2**30, 2**30], dtype=torch.int32)
    both = SparseTensor(near.F.repeat(2, 1), torch.cat([near.C - shift, near.C + shift]))
    model = torch.nn.Sequential(Conv3d(3, 4), Conv3d(4, 2, stride=2)).double()
    expected, result = model(both), model.cuda()(both.cuda()).cpu()
    torch.testing.assert_close((result.F, result.C), (expected.F, expected.C))


@pytest.mark.parametrize("size", [0, 5])
def test_pinning_moving_and_collating(size):
    pinned = create_labeled_batch([size])["inverse"].pin_memory()
    moved = pinned.to("cuda", non_blocking=True)
    assert (pinned.F.is_pinned() and pinned.C.is_pinned()) or not size
    assert isinstance(moved, InverseMap) and moved.F.is_cuda and moved.C.is_cuda
    assert torch.equal(moved.F.cpu(), pinned.F)
    cloud = SparseTensor(torch.ones(size, 1), torch.ones(size, 3).int()).cuda()
    assert sparse_collate([cloud, cloud]).C[:, 0].tolist() == [0] * size + [1] * size


@pytest.mark.parametrize("fp16", [False, True])
def test_tuning_preserves_model_and_ignores_saved_cpu_result(tmp_path, fp16):
    model, batches = SparseSegmenter(widths=(8, 8)), [create_labeled_batch([300, 200])]
    tune(model, batches, enable_fp16=fp16, save_dir=tmp_path)
    before = copy.deepcopy(model.cuda())
    tune(model, batches, enable_fp16=fp16, save_dir=tmp_path)
    assert json.loads((tmp_path / "temp").read_text())["devices"] == [f"cuda: {torch.cuda.get_device_name()}"]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    voxels = batches[0]["input"].cuda()
    torch.testing.assert_close(model(voxels), before(voxels), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_lightning_trains_and_evaluates(precision):
    torch.manual_seed(0)
    model, batch = SparseSegmenter(num_classes=2, widths=(8, 8)), create_labeled_batch([300, 200])
    disabled = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=1, **disabled)
    trainer.fit(model, iter([create_labeled_batch([0]), create_labeled_batch([1]), *[batch] * 50]))
    assert trainer.test(model, iter([batch]), verbose=False)[0]["test/accuracy"] > 0.9
