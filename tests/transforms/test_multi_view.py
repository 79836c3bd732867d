import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.core.batch import ColumnBatch, concatenate_batches
from ocldata.core.columns import DeferredColumn
from ocldata.errors import ConfigError, SampleError
from tests.support.tars import write_shards
from tests.support.transform_checks import apply_to_samples, create_sample, create_seeds

SAMPLES = [create_sample((20 + row, 30, 3), row) | {"label": row} for row in range(4)]


def create_views(**steps):
    chain = {"b": T.RandomHorizontalFlip(), "c": T.Normalize(mean=0, std=1), **steps}
    return {
        "large": {"count": 2, "transforms": {"a": T.RandomResizedCrop(16), **chain}},
        "small": {"count": 3, "transforms": {"a": T.RandomCrop(6), **chain}},
    }


def test_each_view_is_a_crop_with_its_own_draws():
    results = apply_to_samples(T.MultiView(create_views()), SAMPLES, create_seeds(4))
    for sample, result in zip(SAMPLES, results, strict=True):
        assert result.keys() == {"large", "small", "mask", "boxes", "label"}
        assert (result["large"].shape, result["small"].shape) == ((2, 3, 16, 16), (3, 3, 6, 6))
        windows = np.lib.stride_tricks.sliding_window_view(sample["image"], (6, 6), (0, 1)).reshape(-1, 3, 6, 6)
        candidates = {window.tobytes() for window in [*windows, *windows[..., ::-1]]}
        crops = {crop.tobytes() for crop in (result["small"] * 255).round().byte().numpy()}
        assert len(crops) == 3 and crops <= candidates


def test_views_with_equal_chains_differ():
    view = {"transforms": {"a": T.RandomCrop(6)}}
    (result,) = apply_to_samples(T.MultiView({"first": view, "second": view}), SAMPLES[:1], create_seeds(1))
    assert result["first"].shape == (1, 6, 6, 3) and (result["first"] != result["second"]).any()


def test_columns_stay_deferred_and_rows_are_independent_of_batches_and_fusion():
    transform, seeds = T.MultiView(create_views(d=T.RandomErasing(1, value="random"))), create_seeds(4)
    batch = ColumnBatch.from_samples(SAMPLES)
    parts = [transform.apply_batch(batch.take(rows), seeds[rows]) for rows in (np.array([3]), np.array([1, 0, 2]))]
    column = pickle.loads(pickle.dumps(concatenate_batches(parts, np.arange(4))["large"]))
    assert isinstance(column, DeferredColumn) and column.nbytes == 4 * 2 * 16 * 16 * 3
    unfused = T.MultiView(create_views(bb=T.Pad(0), d=T.RandomErasing(1, value="random")))
    expected = torch.stack([row["large"] for row in apply_to_samples(unfused, SAMPLES, seeds)])
    assert torch.equal(column.materialize(torch.device("cpu")), expected)


def test_traits_and_schema_follow_the_chains():
    builtin = T.MultiView(create_views())
    assert builtin.random and builtin.releases_gil and not (builtin.uses_global_rng or builtin.is_deterministic)
    schema = builtin.infer_schema({"image": T.FieldSpec(np.dtype(np.uint8), (None, None, 3))})
    assert schema.keys() == {"large", "small"}
    assert schema["small"] == T.FieldSpec(np.dtype(np.float32), (3, 3, 6, 6), "image")
    builtin.views["small"].transforms["ab"] = T.SimpleTransform({"image": np.flipud})
    assert builtin.uses_global_rng and not builtin.releases_gil
    assert T.MultiView({"view": {"transforms": {"a": T.Resize(4)}}}).is_deterministic


@pytest.mark.parametrize("images", ["image", "photo"])
def test_another_field_may_be_named_in_the_chain_or_not(images):
    transform = T.MultiView({"view": {"count": 2, "transforms": {"a": T.CenterCrop(20, images=images)}}}, "photo")
    (result,) = apply_to_samples(transform, [{"photo": SAMPLES[0]["image"]}], create_seeds(1))
    assert transform.fields == ("photo",)
    np.testing.assert_equal(result, {"view": np.stack([SAMPLES[0]["image"][:, 5:25]] * 2)})


def test_user_steps_are_seeded_and_get_copies(tmp_path):
    def add_noise(sample):
        sample["image"] += np.random.randint(0, 9, sample["image"].shape, np.uint8)
        return sample

    def load_batches(**options):
        chain = {"a": T.Map(add_noise), "b": T.SimpleTransform({"image": v2.RandomCrop(8)}), "c": T.Normalize()}
        transforms = {"a": T.MultiView({"view": {"count": 3, "transforms": chain}})}
        module = WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, seed=0, **options)
        try:
            return torch.cat([batch["view"] for batch in module.train_dataloader()])
        finally:
            module.close()

    shards = write_shards(tmp_path, [8], lambda _: {"image.npy": np.zeros((9, 9, 3), np.uint8)})
    views = load_batches(num_workers=0)
    assert views.shape == (8, 3, 3, 8, 8) and len(views.flatten(0, 1).unique(dim=0)) == 24
    assert views.max() == pytest.approx(8 / 127.5 - 1)
    assert torch.equal(load_batches(num_workers=2), views)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({}, "needs 'views'"),
        ({"v": {"count": 0}}, "views.v.count"),
        ({"v": {"transform": {}}}, "'count' and 'transforms'"),
        ({"v": {"transforms": {"a": np.flip}}}, "views.v.transforms.a is a"),
        ({"v": {"transforms": {"a": T.MixUp()}}}, "one sample to one sample"),
        ({"v": {"transforms": {"a": T.RandomCrop(2, masks="mask")}}}, "transforms the field 'mask'"),
        ({"label": {}}, "would overwrite"),
        ({"v": {"count": 8, "transforms": {"a": T.Pad(1, p=0.5), "b": T.Normalize()}}}, "view 'v' has the shapes"),
    ],
)
def test_invalid_views(views, message):
    with pytest.raises((ConfigError, SampleError), match=message):
        apply_to_samples(T.MultiView(views), SAMPLES, create_seeds(4))


def test_an_edit_of_a_chain_takes_effect():
    transform = T.MultiView({"view": {"transforms": {"a": T.Resize(8), "b": T.CenterCrop(6)}}})
    transform.views["view"].transforms["b"].size = (4, 4)
    assert transform.apply(SAMPLES[0], 0)["view"].shape == (1, 4, 4, 3)


def test_the_draws_of_all_views_are_uncorrelated():
    view = {"count": 3, "transforms": {"a": T.RandomHorizontalFlip(), "b": T.RandomSolarize(0)}}
    batch = ColumnBatch({"image": np.tile(np.uint8([[[0], [1]]]), (4000, 1, 1, 1))})
    result = T.MultiView({"first": view, "second": view}).apply_batch(batch, create_seeds(4000))
    pixels = np.hstack([result[name].to_numpy()[:, :, 0, 0, 0] for name in ("first", "second")])
    draws = np.hstack([pixels > 1, np.isin(pixels, (1, 254))])
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(12), atol=0.07)
