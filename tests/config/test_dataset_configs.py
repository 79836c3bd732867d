"""Every shipped dataset config, on tiny shards in its dataset's format."""

import io
import random
import shutil

import numpy as np
import pytest
import torch
from hydra.types import RunMode
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from ocldata import load_datamodule
from ocldata.cli import main as run_cli
from ocldata.config.composer import Composer
from ocldata.config.prepared import add_prepare_hint
from ocldata.errors import DataError, MissingDataError
from ocldata.prepare.catalog import get_recipe
from ocldata.sources.shards import ShardSource
from ocldata.train import main as train
from tests.support.tars import write_shards

SMALL = ["dataset.batch_size=2", "dataset.num_workers=0"]


def make_pixels(index, *shape):
    return np.random.default_rng(index).integers(0, 256, shape, np.uint8)


def make_masks(index, count, *shape):
    ids = make_pixels(index, *shape, 1) % count
    return np.stack([ids == k for k in range(count)], axis=-4).astype(np.uint8) * 255


def encode_image(index, kind="JPEG"):
    Image.fromarray(make_pixels(index, 30, 40, 3)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def make_clevr_sample(index):
    visibility = np.float32(np.arange(11) < 6 + index % 3)  # Five, six or seven objects, and the background.
    image, mask = make_pixels(index, 240, 320, 3), make_masks(index, 11, 240, 320)
    return {"image.npy": image, "mask.npy": mask, "visibility.npy.gz": visibility, "x.npy": visibility}


def make_cater_sample(index):
    positions = np.zeros((33, 11, 3), np.float32)
    positions[5, 6 + index % 2 :] = np.inf
    image, mask = make_pixels(index, 33, 8, 8, 3), make_masks(index, 11, 33, 8, 8)
    return {"image.npy.gz": image, "mask.npy.gz": mask, "object_positions.npy.gz": positions}


def make_sprites_sample(index):
    return {"image.npy.gz": make_pixels(index, 35, 35, 3), "mask.npy.gz": make_masks(index, 4, 35, 35)}


def make_movi_sample(index):
    return {
        "video.npy.gz": make_pixels(index, 24, 8, 8, 3),
        "segmentations.npy.gz": make_pixels(index, 24, 8, 8, 1) % 11,
    }


def make_coco_sample(index):
    if not (count := index % 3):
        return {"image.jpg": encode_image(index)}
    return {
        "image.jpg": encode_image(index),
        "instance_mask.npy.gz": make_pixels(index, count, 30, 40, 1) % 2,
        "instance_bbox.npy": np.float32([[10, 5, 10, 10]] * count),
        "instance_category.npy": np.ones(count, np.uint8),
    }


def make_voc_sample(index):
    ids = np.uint8([0, 1, 2, 255])[make_pixels(index, 30, 40, 1) % 4]
    return {"image.jpg": encode_image(index), "segmentation-instance.npy.gz": ids, "segmentation-class.npy.gz": ids}


def make_clip_sample(index):
    frames = {f"video.{number:05}.jpg": encode_image(number) for number in range(4)}
    masks = {f"mask.{number:05}.npy": make_pixels(number, 30, 40, 1) % 3 for number in range(4)}
    return frames | masks | {"frame_count.cls": 4}


def encode_video():
    import av

    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=25, width=48, height=32)
        for frame in [*(av.VideoFrame.from_ndarray(image) for image in make_pixels(0, 14, 32, 48, 3)), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "mes données [1] {a,b}"
    clip = encode_video()
    sample_factories = {
        "clevr_with_masks": make_clevr_sample,
        "cater_with_masks": make_cater_sample,
        "coco2017": make_coco_sample,
        "coco_panoptic": lambda index: (
            make_coco_sample(1)
            | {"instance_is_crowd.npy": np.bool([0]), "ignore_mask.npy": make_pixels(index, 1, 30, 40) % 2}
        ),
        "coco_stuff": lambda index: {
            "image.jpg": encode_image(index),
            "stuffthings_mask.npy": make_pixels(index, 30, 40, 1) % 3,
        },
        "clevrtex": lambda index: make_clevr_sample(index) | {"mask.npy": make_pixels(index, 240, 320, 1) % 11},
        "voc2012": make_voc_sample,
        "davis2017": make_clip_sample,
        "clevr_v1": lambda index: {"image.png": encode_image(index, "PNG")},
        "clevrer": lambda index: {"video.mp4": clip},
        "folder": lambda index: {"image.jpg": encode_image(index), "label.cls": index},
        **dict.fromkeys(["movi_c", "movi_e"], make_movi_sample),
        **dict.fromkeys(["tetrominoes", "multi_dsprites"], make_sprites_sample),
        "objects_room": lambda index: make_sprites_sample(index) | {"mask.npy.gz": make_masks(index, 7, 35, 35)},
    }
    names = {"voc2012": ["trainaug", "val"], "clevrer": ["train", "validation"]}
    for directory, make in sample_factories.items():
        for order, split in enumerate(names.get(directory, ["train", "val"])):
            write_shards(root / directory / split, [3, 3], make, first=6 * order)
    write_shards(root / "coco2017/test", [3], lambda index: {"image.jpg": encode_image(index)}, first=12)
    return root


@pytest.fixture
def prefix(dataset_root, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(dataset_root))
    return dataset_root


def load_batches(name, split, *overrides):
    datamodule = load_datamodule(name, [*SMALL, *overrides])
    try:
        return list(getattr(datamodule, f"{split}_dataloader")())
    finally:
        datamodule.close()


def read_keys(name, split):
    return [key for batch in load_batches(name, split) for key in batch["__key__"]]


SHAPES = {
    **dict.fromkeys(["clevr", "clevr6", "clevrtex"], ((3, 128, 128), 11)),
    **dict.fromkeys(["cater", "cater6"], ((33, 3, 8, 8), 11)),
    **dict.fromkeys(["cater_image", "cater6_image", "movi_c_image"], ((3, 8, 8), 11)),
    **dict.fromkeys(["tetrominoes", "multi_dsprites", "objects_room"], ((3, 35, 35), 4)),
    **dict.fromkeys(["clevr_v1", "folder"], ((3, 128, 128), None)),
    "movi_c": ((24, 3, 8, 8), 11),
    "movi_e": ((24, 3, 8, 8), 24),
    "movi_e_image": ((3, 8, 8), 24),
    **dict.fromkeys(["coco", "coco_panoptic", "coco_stuff"], ((3, 224, 224), None)),
    "voc2012_trainaug": ((3, 224, 224), 3),
    "davis2017": ((4, 3, 224, 224), 3),
    "clevrer": ((6, 3, 128, 128), None),
    "dummy": ((3, 64, 64), 4),
}
# The configs that differ from one in SHAPES only in their directory.
BASE_CONFIGS = {
    **dict.fromkeys(["davis2017_unsupervised", "ytvis2021"], "davis2017"),
    **{f"clevrtex_{variant}": "clevrtex" for variant in ("pbg", "vbg", "grassbg", "camo")},
    **{
        f"movi_{variant}{resolution}{frames}": f"movi_{base}{frames}"
        for variant, base in zip("abcde", "cccee", strict=True)
        for resolution in ("", "_256")
        for frames in ("", "_image")
    },
}


def test_every_shipped_config_is_covered():
    tested_elsewhere = {"directory", "semantic_kitti", "clevrtex_outd", "ytvis2019"}
    tested_elsewhere |= {"videosaur_movi_c", "videosaur_movi_e", "videosaur_ytvis"}
    assert set(Composer().list_choices("dataset")) - tested_elsewhere == {*SHAPES, *BASE_CONFIGS}


def test_variants_differ_from_their_base_config_only_in_the_directory():
    composer, texts = Composer(), {}
    for name in {*BASE_CONFIGS, *BASE_CONFIGS.values()}:
        text = OmegaConf.to_yaml(composer.load_configuration(f"dataset/{name}", [], RunMode.MULTIRUN).dataset)
        texts[name] = text.replace(f"/{get_recipe(name).directory}/", "/DIRECTORY/")
    assert all(texts[name] == texts[base] for name, base in BASE_CONFIGS.items())


@pytest.mark.parametrize("name", SHAPES)
def test_config_delivers_its_shapes_and_trains(name, prefix, tmp_path, capsys):
    shape, channels = SHAPES[name]
    batch = load_batches(name, "val", "dataset.val_subset={first:2}" if name.endswith("image") else "seed=0")[0]
    assert batch["image"].shape[1:] == shape and batch["image"].dtype == torch.float32
    if channels:
        assert batch["mask"].shape[1:] == (*shape[:-3], channels, *shape[-2:]) and batch["mask"].dtype == torch.float32
        assert batch["mask"].sum(dim=-3).unique().tolist() == ([0, 1] if name.startswith("voc") else [1])
    short_run = ["trainer.max_steps=1", "trainer.limit_val_batches=1", "model.width=4", "model.decoder_strides=[1]"]
    train([f"+dataset={name}", *SMALL, *short_run, "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}"])
    assert "val/loss" in capsys.readouterr().out.partition("Finished.")[2]


def test_clevr_equals_torchvision_and_training_reads_no_masks(prefix):
    batch, stored = load_batches("clevr", "val")[0], make_clevr_sample(6)
    image = functional.center_crop(torch.from_numpy(stored["image.npy"]).permute(2, 0, 1), [192])
    torch.testing.assert_close(
        (batch["image"][0] + 1) * 127.5, functional.resize(image, [128]).float(), atol=1.01, rtol=0
    )
    mask = functional.center_crop(torch.from_numpy(stored["mask.npy"][..., 0]), [192])
    assert torch.equal(batch["mask"][0] * 255, functional.resize(mask, [128], InterpolationMode.NEAREST_EXACT).float())
    assert set(load_batches("clevr", "train")[0]) == {"__key__", "image", "batch_size"}


def test_objects_room_has_one_background_channel(prefix):
    stored = make_masks(6, 7, 35, 35)[..., 0] > 0
    assert np.array_equal(load_batches("objects_room", "val")[0]["mask"][0], [stored[:4].any(axis=0), *stored[4:]])


def test_filters_and_slices(prefix):
    assert read_keys("clevr6", "val") == ["6", "7", "9", "10"]
    assert read_keys("cater6", "val") == ["6", "8", "10"]
    videos = [[key.partition("_")[0] for key in read_keys("clevrer", split)] for split in ("test", "val")]
    assert videos == [["6", "7", "8", "9"], ["10", "11"]]
    frames = {f"{key}_{frame}" for key in range(6) for frame in random.Random(key + 457834752).sample(range(24), 9)}
    assert set(read_keys("movi_c_image", "train")) == frames
    assert len(read_keys("movi_c_image", "test")) == 6 * 24
    assert read_keys("cater6_image", "val")[:3] == [
        f"6_{frame}" for frame in random.Random(457834759).sample(range(33), 3)
    ]


def test_coco_pads_its_instances_and_has_none_in_the_test_split(prefix):
    masks = load_batches("coco", "val", "dataset.batch_size=3")[0]["instance_mask"]
    assert masks.dtype == torch.uint8 and masks.amax(dim=(2, 3)).tolist() == [[0, 0], [1, 0], [1, 1]]
    assert load_batches("coco", "test")[0]["instance_mask"].shape == (2, 0, 224, 224)


def test_a_stale_shard_is_an_error(tmp_path, monkeypatch):
    for split in ("train", "test"):
        write_shards(tmp_path / "clevr_with_masks" / split, [2], make_clevr_sample)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    with pytest.raises(DataError, match=r"test/shard-000000\.tar"):
        load_batches("clevr", "train")


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize(("name", "recipe"), [("clevr6", "clevr"), ("voc2012_trainaug", "voc2012"), ("coco", "coco")])
def test_missing_data_names_the_command(name, recipe, is_set, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path) if is_set else "")
    with pytest.raises(MissingDataError, match=f"ocldata prepare {recipe}$"):
        load_datamodule(name)


@pytest.mark.parametrize("kind", ["masks", "videos", "arrays"])
def test_folder_config_matches_the_prepared_fields(kind, tmp_path, monkeypatch):
    source = tmp_path / "source"
    for directory in ("images", "masks") if kind == "masks" else ("cats",):
        (source / directory).mkdir(parents=True)
    for index in range(4):
        if kind == "masks":
            (source / f"images/{index}.jpg").write_bytes(encode_image(index))
            Image.fromarray(make_pixels(index, 30, 40) % 3).save(source / f"masks/{index}.png")
        elif kind == "videos":
            (source / f"cats/{index}.mp4").write_bytes(encode_video())
        else:
            np.save(source / f"cats/{index}.npy", np.zeros(5))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "prefix"))
    run_cli(["prepare", "folder", "--source", str(source)])
    shapes = {
        field: value.shape[1:] for field, value in load_batches("folder", "val")[0].items() if torch.is_tensor(value)
    }
    expected = {
        "masks": {"image": (3, 128, 128), "mask": (3, 128, 128)},
        "videos": {"image": (6, 3, 128, 128), "label": (), "decoded_indices": (6,)},
        "arrays": {"array": (5,), "label": ()},
    }
    assert shapes == expected[kind]


def test_unprepared_splits_are_dropped_and_deleted_splits_are_errors(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.jpg").write_bytes(encode_image(0))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "one"))
    run_cli(["prepare", "folder", "--source", str(tmp_path / "a.jpg")])
    assert "shards=null" not in capsys.readouterr().out
    run_cli(["verify", "+dataset=folder", "--workers", "1"])
    assert "Checked 1 samples" in capsys.readouterr().out
    short_run = ["dataset.batch_size=1", "trainer.max_steps=1", "model.width=4", "model.decoder_strides=[1]"]
    train(
        ["+dataset=folder", *short_run, "dataset.num_workers=0", "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}"]
    )
    assert "Finished." in capsys.readouterr().out

    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "scenes"))
    run_cli(["prepare", "scenes", "--output", str(tmp_path / "scenes"), "--limit", "2"])
    assert list(load_datamodule("clevr").splits) == ["train", "val"]
    shutil.rmtree(tmp_path / "scenes/clevr_with_masks/val")
    with pytest.raises(MissingDataError):
        load_batches("clevr", "val")
    with pytest.raises(SystemExit, match="ocldata prepare scenes"):
        train(["+dataset=clevr", *short_run, "mode=validate", f"hydra.run.dir={tmp_path}/validation"])


@pytest.mark.parametrize(
    ("shards", "expected"),
    [("prefix/movi_c_256/val", ["movi_c_256"]), ("prefix/movi_c/val", ["movi_c"]), ("movi_c/val", [])],
)
def test_missing_split_names_only_the_command_for_its_directory(shards, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", f"{tmp_path}/prefix/")
    dataset = OmegaConf.create(
        {"val_shards": [f"${{oc.env:DATASET_PREFIX}}/movi_c{size}/val" for size in ("", "_256")]}
    )
    with pytest.raises(MissingDataError) as caught, add_prepare_hint(dataset):
        ShardSource(tmp_path / shards)
    assert str(caught.value).split("\nTo get the data, run: ocldata prepare ")[1:] == expected


def test_clevrer_loads_without_validation_shards(prefix):
    assert len(load_batches("clevrer", "train", "dataset.val_shards=null", "dataset.test_shards=null")) == 3


@pytest.mark.parametrize("is_prefix_set", [False, True])
def test_own_shards_need_no_default_shards_for_unused_splits(
    is_prefix_set, dataset_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path) if is_prefix_set else "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").symlink_to(dataset_root / "tetrominoes")
    own_shards = ["dataset.train_shards=mine/train", "dataset.val_shards=mine/val"]
    assert list(load_datamodule("tetrominoes", own_shards).splits) == ["train", "val"]
    arguments = ["+dataset=tetrominoes", *SMALL, "trainer.max_steps=1", "model.width=4", "model.decoder_strides=[1]"]
    train([*arguments, *own_shards])
    assert "val/loss" in capsys.readouterr().out
    train([*arguments, "mode=test", "dataset.test_shards=mine/val"])
    assert "test/loss" in capsys.readouterr().out
    for overrides in ([*own_shards, "mode=test"], own_shards[:1]):
        with pytest.raises(SystemExit, match="ocldata prepare tetrominoes"):
            train([*arguments, *overrides])
