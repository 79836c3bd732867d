"""The configs for VideoSAUR's shards, whose training splits hold no masks."""

import numpy as np
import pytest

from ocldata import load_datamodule
from tests.support.configs import load_first_batch
from tests.support.tars import write_tar

OVERRIDES = ["dataset.batch_size=1", "dataset.num_workers=0"]


def load_splits(name, stem, video, segmentations, root, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(root))
    write_tar(root / f"videosaur/{stem}-train-000000.tar", [("0.video.npy", video)])
    members = [("1.video.npy", video), ("1.segmentations.npy", segmentations)]
    write_tar(root / f"videosaur/{stem}-validation-000000.tar", members)
    return [load_first_batch(load_datamodule(name, OVERRIDES), split) for split in ("train", "val")]


@pytest.mark.parametrize(("name", "class_count"), [("movi_c", 11), ("movi_e", 24)])
def test_movi_ids_become_one_hot(name, class_count, tmp_path, monkeypatch):
    video = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
    ids = video[..., :1] % class_count
    train, val = load_splits(f"videosaur_{name}", f"{name}/{name}", video, ids, tmp_path, monkeypatch)
    assert train["image"].shape == (1, 4, 3, 8, 8)
    np.testing.assert_allclose(val["image"][0], video.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    np.testing.assert_array_equal(val["mask"][0], (ids == np.arange(class_count)).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("categories", [[26], [9, 26, 26]])
def test_youtube_vis_channels_hold_category_ids_and_may_overlap(categories, tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    video = generator.integers(0, 256, (5, 224, 230, 3), np.uint8)
    is_instance = generator.random((5, 224, 230, len(categories))) < 0.3
    channels = is_instance * np.uint8(categories)
    train, val = load_splits("videosaur_ytvis", "ytvis2021_resized/ytvis", video, channels, tmp_path, monkeypatch)
    assert train["image"].shape == (1, 4, 3, 224, 224)
    image = (video[:, :, 3:227] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(val["image"][0], image.transpose(0, 3, 1, 2), atol=1e-5)
    masks = is_instance[:, :, 3:227].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(val["mask"][0, :, 1:], masks)
    np.testing.assert_array_equal(val["mask"][0, :, 0], ~masks.any(axis=1))
