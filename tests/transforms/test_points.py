import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import accuracy_score, jaccard_score

from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.models.sparse_segmenter import SparseSegmenter
from ocldata.sparse import sparse_collate_fn
from ocldata.transforms.points import RandomRotatePoints, RandomScalePoints, RemapLabels, Voxelize
from tests.support.clouds import create_labeled_cloud, single_torch_thread  # noqa: F401

CLASSES = RemapLabels({0: -1, 40: 0, 50: 1})
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def create_sample(number, size=None):
    arrays = {name.removesuffix(".npy"): array for name, array in create_labeled_cloud(number, size).items()}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def create_batch(samples):
    return sparse_collate_fn(list(Voxelize(0.25, labels="labels")(CLASSES(samples))))


def test_features_and_labels_follow_their_points():
    cloud = {**create_sample(0), "time": np.arange(200, dtype=np.float32)}
    step = Voxelize(0.5, features="time", labels="labels")
    result = step.apply(dict(cloud), 0)
    coords, first = np.unique(np.floor(cloud["points"][:, :3] / 0.5), axis=0, return_index=True)
    np.testing.assert_array_equal(result["input"].C, coords)
    np.testing.assert_array_equal(result["input"].F, np.c_[cloud["points"], cloud["time"]][first], strict=True)
    np.testing.assert_array_equal(result["labels"].F, cloud["labels"][first], strict=True)
    assert set(result) == {"input", "labels", "inverse", "point_labels"}
    assert set(step.outputs) == {*cloud, *result}
    assert set(Voxelize(1, labels="labels", inverse=None).apply(create_sample(0), 0)) == {"input", "labels"}


@pytest.mark.parametrize("sizes", [(50, 0, 120, 1), (60, 60), (1, 1), (0,)])
def test_the_inverse_leads_each_point_to_its_voxel_in_the_batch(sizes):
    clouds = [create_sample(number, size) for number, size in enumerate(sizes)]
    samples = list(Voxelize(0.5, labels="labels")(clouds))
    sparse_collate_fn(samples)  # Must leave the samples as they were.
    batch = sparse_collate_fn(samples)
    numbers = np.repeat(range(len(sizes)), sizes)
    cells = np.floor(np.concatenate([cloud["points"][:, :3] for cloud in clouds]) / 0.5)
    np.testing.assert_array_equal(batch["input"].C[batch["inverse"].F], np.c_[numbers, cells])
    np.testing.assert_array_equal(batch["point_labels"].F, np.concatenate([cloud["labels"] for cloud in clouds]))
    np.testing.assert_array_equal(batch["point_labels"].C[:, 0], numbers)


def test_rotation_turns_every_field_by_one_angle():
    points = create_sample(0)["points"]
    result = RandomRotatePoints((90, 90), ["a", "b"]).apply({"a": points, "b": np.array([[1, 0, 2]])}, 0)
    np.testing.assert_allclose(result["a"], points[:, [1, 0, 2, 3]] * np.float32([-1, 1, 1, 1]), atol=1e-6, strict=True)
    np.testing.assert_allclose(result["b"], [[0, 1, 2]], atol=1e-12)


def test_draws_depend_on_the_seed_alone_and_fill_their_range():
    def draw_points(step):
        return np.array([step.apply({"points": np.array([[1.0, 0, 1, 7]])}, seed)["points"][0] for seed in range(200)])

    rotated, scaled = draw_points(RandomRotatePoints(30)), draw_points(RandomScalePoints((0.5, 2)))
    assert (rotated == draw_points(RandomRotatePoints(30))).all() and (
        scaled == draw_points(RandomScalePoints((0.5, 2)))
    ).all()
    angles = np.degrees(np.arctan2(rotated[:, 1], rotated[:, 0]))
    assert -30 <= angles.min() < -27 and 27 < angles.max() <= 30
    assert 0.5 <= scaled[:, 0].min() < 0.6 and 1.9 < scaled[:, 0].max() <= 2
    assert (scaled[:, 2] == scaled[:, 0]).all() and (scaled[:, 3] == 7).all()


@pytest.mark.parametrize(
    ("step", "fields", "message"),
    [
        (Voxelize(1, labels="labels"), {"labels": np.zeros(3)}, r"'labels' has shape \[3\], but there are 200"),
        (Voxelize(1), {"points": np.full((2, 3), np.nan)}, "'points'.*not finite"),
        (RandomScalePoints(), {"points": np.zeros((4, 2))}, "'points' must have shape"),
        (CLASSES, {"labels": np.array([40, 41])}, "id 41"),
        (CLASSES, {"labels": np.array([65535], np.uint16)}, "id 65535"),
        (CLASSES, {"labels": np.array([-3])}, "id -3"),
        (CLASSES, {"labels": np.array([40.0])}, "integer"),
    ],
)
def test_bad_samples_name_the_field(step, fields, message):
    with pytest.raises(SampleError, match=message):
        step.apply({**create_sample(0), **fields}, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Voxelize(0),
        lambda: Voxelize(1, labels="input"),
        lambda: RandomRotatePoints((10, -10)),
        lambda: RandomScalePoints((0, 1)),
        lambda: RemapLabels({"40": 1}),
    ],
)
def test_bad_arguments_are_refused(build):
    with pytest.raises(ConfigError):
        build()


@pytest.mark.parametrize("size", [0, 1, 2])
@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_tiny_batches_give_every_parameter_a_finite_gradient(size):
    model = SparseSegmenter(num_classes=2, widths=(4, 4, 4))
    model.training_step(create_batch([create_sample(0, size)]), 0).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_the_model_learns_and_is_scored_per_point():
    torch.manual_seed(0)
    model, clouds = SparseSegmenter(num_classes=3, widths=(8, 8)), [create_sample(number) for number in range(3)]
    trainer = pl.Trainer(max_epochs=1, **QUIET)
    trainer.fit(model, iter([create_batch(clouds)] * 40))
    (scores,) = trainer.test(model, iter([create_batch(clouds[:2]), create_batch(clouds[2:])]), verbose=False)

    whole = create_batch(clouds)
    labels, predicted = whole["point_labels"].F, model.eval()(whole["input"]).argmax(1)[whole["inverse"].F]
    known = labels[labels >= 0], predicted[labels >= 0]
    assert 0.9 < scores["test/accuracy"] == pytest.approx(accuracy_score(*known))
    assert scores["test/miou"] == pytest.approx(
        jaccard_score(*known, labels=[0, 1, 2], average="macro", zero_division=0)
    )


def test_the_model_names_what_a_batch_lacks():
    with pytest.raises(ConfigError, match=r"'labels'.*image"):
        SparseSegmenter().training_step({"image": torch.zeros(1)}, 0)
    with pytest.raises(DataError, match="RemapLabels"):
        SparseSegmenter().training_step(sparse_collate_fn(list(Voxelize(1, labels="labels")([create_sample(0)]))), 0)
