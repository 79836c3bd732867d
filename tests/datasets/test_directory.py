import io
import os
import pickle
import shutil

import numpy as np
import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf
from PIL import Image
from torchvision.datasets import ImageFolder

import ocldata
from ocldata import DirectoryDataModule, WebdatasetDataModule
from ocldata.config.composer import Composer
from ocldata.config.search_path import ROOT_CONFIG
from ocldata.errors import ConfigError, DataError, MissingDataError, SampleError
from ocldata.prepare.run import prepare_dataset
from ocldata.sources.directory.source import DirectorySource
from tests.support.prepared import encode_image, encode_palette_png, generate_noise, write_files


def encode_array(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def encode_bmp(seed):
    return encode_image(generate_noise(seed), "BMP")


def write_classes(directory, count=12):
    return write_files(directory, {f"{'ab'[seed % 2]}/{seed}.bmp": encode_bmp(seed) for seed in range(count)})


def open_training(directory, **options):
    return DirectoryDataModule(train_directory=directory, **{"batch_size": 2, "num_workers": 0} | options)


def read_images(loader):
    return {
        key: image.tolist() for batch in loader for key, image in zip(batch["__key__"], batch["image"], strict=True)
    }


def test_labels_classes_and_pixels_equal_image_folder(tmp_path):
    names = ["Zebra/0.jpg", "ant/1.PNG", "ant/deep/2.bmp", "ant eater/3.webp", "10/4.tif", "9/5.JPEG", "é/6.ppm"]
    for seed, name in enumerate(names):
        for mode in ("RGB", "L"):
            (path := tmp_path / name.replace(".", f"{mode}.")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generate_noise(seed, 17, 23, 3)).convert(mode).save(path)
    (tmp_path / "linked").symlink_to(tmp_path / "Zebra")
    expected, datamodule = ImageFolder(tmp_path), open_training(tmp_path)
    samples = {sample["__key__"]: sample for sample in datamodule.train_data_iterator()}
    assert datamodule.open_source("train").class_names == tuple(expected.classes)
    assert len(samples) == len(expected) == 16
    for (path, _), (image, label) in zip(expected.samples, expected, strict=True):
        sample = samples["train" + path.removeprefix(str(tmp_path)).rpartition(".")[0]]
        assert sample["label"] == label
        np.testing.assert_array_equal(sample["image"], np.asarray(image), strict=True)


LAYOUTS = {
    "holdout": {f"{'ab'[seed % 2]}/v1.{seed}.bmp": encode_bmp(seed) for seed in range(13)},
    "masks": {
        "train/images/0.jpg": encode_image(generate_noise(0), "JPEG", orientation=6),
        "train/masks/0.png": encode_palette_png(generate_noise(1, 6, 8)),
        "val/images/1.bmp": encode_bmp(1),
        "val/masks/1.npy": encode_array(generate_noise(2, 6, 8).astype(np.int32)),
        "test/images/2.bmp": encode_bmp(2),
        "test/images/3.bmp": encode_bmp(3),
        "test/masks/3.png": encode_palette_png(generate_noise(3, 6, 8)),
    },
    "arrays": {
        f"{split}/{name}/0.npy": encode_array(generate_noise(0, 3)) for split in ("train", "val") for name in "ab"
    },
    "videos": {"0.mp4": b"first", "1.mp4": b"second", "2.MKV": b"third", "notes.txt": b"x"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_equal_those_of_prepare_folder(tmp_path, layout):
    root = write_files(tmp_path / "in", LAYOUTS[layout])
    splits = list(prepare_dataset("folder", tmp_path, source=root).counts)
    options = {"batch_size": 1, "num_workers": 0}
    prepared = WebdatasetDataModule(**{f"{split}_shards": tmp_path / "folder" / split for split in splits}, **options)
    in_place = DirectoryDataModule(root, **options)
    assert list(in_place.splits) == splits
    for split in splits * 2:  # The second time from the sample cache.
        actual, expected = (list(getattr(one, f"{split}_data_iterator")()) for one in (in_place, prepared))
        np.testing.assert_equal(actual, expected)
        types = [[{k: getattr(v, "dtype", type(v)) for k, v in s.items()} for s in one] for one in (actual, expected)]
        assert types[0] == types[1]


def test_split_directories_share_their_classes(tmp_path):
    write_files(tmp_path, dict.fromkeys(["x/a/0.bmp", "x/b/1.bmp", "y/b/2.bmp", "z/3.bmp"], encode_bmp(0)))
    directories = {"train_directory": "x", "val_directory": "y", "test_directory": "z"}
    datamodule = DirectoryDataModule(**{name: tmp_path / path for name, path in directories.items()}, num_workers=0)
    assert [(s["__key__"], s["label"]) for s in datamodule.val_data_iterator()] == [("val/b/2", 1)]
    assert [sorted(sample) for sample in datamodule.test_data_iterator()] == [["__key__", "image"]]


def test_patterns_and_a_mask_directory_select_the_files(tmp_path):
    ids = generate_noise(0, 6, 8)
    write_files(tmp_path, {"val/0.bmp": encode_bmp(0), "other/1.bmp": b"x", "drawn/0.png": encode_palette_png(ids)})
    with pytest.raises(DataError, match=r"(?s)ambiguous.*`layout` and `mask_layout`"):
        DirectoryDataModule(tmp_path).val_dataloader()
    datamodule = DirectoryDataModule(tmp_path, layout="{split}", mask_directory=tmp_path / "drawn", num_workers=0)
    np.testing.assert_array_equal(next(datamodule.val_data_iterator())["mask"], ids[..., None])


def test_the_second_epoch_reads_no_file(tmp_path, monkeypatch):
    expected = read_images(open_training(write_classes(tmp_path)).train_dataloader())
    loader = open_training(tmp_path).train_dataloader()
    monkeypatch.setattr(DirectorySource, "read_rows", None)
    assert read_images(loader) == expected


@pytest.mark.parametrize("change", ["contents", "contents with the old mtime", "mtime", "swap", "removal"])
def test_a_changed_file_is_not_served_from_the_cache(tmp_path, change):
    datamodule, path = open_training(write_classes(tmp_path), batch_size=1), tmp_path / "a/0.bmp"
    loader, status = datamodule.train_dataloader(), path.stat()
    read_images(loader)
    if change.startswith("contents"):
        path.write_bytes(encode_bmp(99))
    if change.endswith("mtime"):
        os.utime(path, ns=(0, status.st_mtime_ns + (change == "mtime")))
    if change == "swap":
        path.rename(tmp_path / "moved"), (tmp_path / "a/2.bmp").rename(path)
        (tmp_path / "moved").rename(tmp_path / "a/2.bmp")
    if change == "removal":
        path.unlink()
    with pytest.raises(DataError, match=r"a/0\.bmp (changed|was removed) while it was in use"):
        next(iter(loader))
    expected = {f"train/{p.parent.name}/{p.stem}": np.asarray(Image.open(p)).tolist() for p in tmp_path.glob("*/*")}
    assert read_images(datamodule.train_dataloader()) == expected


def test_a_recent_snapshot_is_checked_only_after_a_directory_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("ocldata.sources.directory.files._STAT_SECONDS", 1000)
    source = open_training(write_classes(tmp_path)).open_source("train")
    source.check_unchanged()
    (tmp_path / "a/0.bmp").write_bytes(encode_bmp(99))
    source.check_unchanged()
    with pytest.raises(DataError, match=r"a/0\.bmp changed"):
        source.read_rows(np.arange(len(source)), ("image",))
    (tmp_path / "a/0.bmp").unlink()
    with pytest.raises(DataError, match=r"a/0\.bmp was removed"):
        source.check_unchanged()


def test_added_files_are_reported_and_reach_the_next_loader(tmp_path, caplog):
    datamodule = open_training(write_classes(tmp_path))
    loader = datamodule.train_dataloader()
    write_files(tmp_path, {"log.txt": b"x"})
    assert len(list(loader)) == 6
    assert "added" not in caplog.text
    write_files(tmp_path, {"a/new.bmp": encode_bmp(0), "c/new.bmp": encode_bmp(1)})
    assert len(list(loader)) == 6
    assert "2 files were added" in caplog.text
    assert len(list(datamodule.train_dataloader())) == 7


def test_a_moved_directory_resumes_and_other_files_do_not(tmp_path):
    loader = open_training(write_classes(tmp_path / "first")).train_dataloader()
    next(batches := iter(loader))
    state, expected = loader.state_dict(), read_images(batches)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copy)
    (resumed := open_training(copy).train_dataloader()).load_state_dict(state)
    assert list(read_images(resumed).items()) == list(expected.items())
    (copy / "a/0.bmp").rename(copy / "b/0.bmp")
    write_files(tmp_path, {"first/a/0.bmp": encode_image(generate_noise(0, 9, 9, 3), "BMP")})
    for directory in (copy, tmp_path / "first"):
        with pytest.raises(DataError, match="Cannot resume: the keys or sizes"):
            open_training(directory).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"not an image"), "cannot be decoded"),
        (lambda path: path.write_bytes(bytes(2000)), "OCLDATA_MEMBER_LIMIT"),
        (lambda path: path.write_bytes(encode_image(np.zeros((6, 8), np.uint16))), "uint16, but the field is uint8"),
        (lambda path: path.symlink_to("missing"), "broken link"),
        (os.mkfifo, "is empty"),
    ],
)
def test_a_bad_file_is_named_or_skipped(tmp_path, monkeypatch, create_file, message):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1K")
    create_file(write_classes(tmp_path, 3) / "b/bad.png")
    with pytest.raises(SampleError, match=rf"b/bad\.png.*{message}"):
        list(open_training(tmp_path).train_dataloader())
    assert len(read_images(open_training(tmp_path, on_error="skip").train_dataloader())) == 3


def test_a_pickled_source_reads_the_same_versions(tmp_path):
    source = open_training(write_classes(tmp_path)).open_source("train")
    next(source.read(np.arange(1), ("image",)))
    data = pickle.dumps(source)
    write_files(tmp_path, {"a/0.bmp": encode_bmp(99)})
    copy = pickle.loads(data)
    assert copy.identity == source.identity
    with pytest.raises(DataError, match="changed"):
        copy.read_rows(np.arange(1), ("image",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs either root"),
        ({"root": "a", "val_directory": "b"}, "but not both"),
        ({"root": ["a"]}, "root must be the path"),
        ({"root": "memory://a"}, "must be local"),
        ({"root": "a", "layout": {"class": None}}, "layout must be a pattern"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        DirectoryDataModule(**options)


def test_missing_data_is_named(tmp_path):
    datamodule = DirectoryDataModule(tmp_path / "later", batch_size=2)
    with pytest.raises(MissingDataError, match="later does not exist"):
        datamodule.train_dataloader()
    write_classes(tmp_path / "later")
    assert len(datamodule.train_dataloader()) == 5
    with pytest.raises(ConfigError, match="no test split, only train and val"):
        datamodule.test_dataloader()


def test_the_shipped_config_reports_an_ambiguous_layout(tmp_path):
    overrides = [f"dataset.root={write_files(tmp_path, {'val/0.bmp': b'x', 'other/1.bmp': b'x'})}"]
    with pytest.raises(DataError, match=r"(?s)The layout is ambiguous.*only classes"):
        ocldata.load_datamodule("directory", overrides).train_dataloader()
    assert ocldata.load_datamodule("directory", [*overrides, "dataset.layout='{class}'"]).fields == ["label"]


def test_the_shipped_config_delivers_images_and_labels(tmp_path):
    overrides = [f"dataset.root={write_classes(tmp_path)}", "dataset.num_workers=0"]
    (batch,) = ocldata.load_datamodule("directory", overrides).val_dataloader()
    assert (batch["image"].shape, batch["label"].tolist()) == ((2, 3, 128, 128), [0, 1])


@pytest.mark.parametrize(
    ("layout", "overrides", "key", "expected"),
    [
        ("masks", ["dataset.eval_transforms.t30_one_hot.classes=256"], "eval_transforms.t30_one_hot.void", 255),
        ("videos", ["dataset.train_transforms.t02_decode.stride=3"], "train_transforms.t02_decode.stride", 3),
        ("arrays", [], "fields", ["array", "label"]),
        ("arrays", [], "train_transforms", {}),
        ("videos", ["preprocessing=none"], "train_transforms", {}),
    ],
)
def test_the_shipped_config_follows_the_contents(tmp_path, layout, overrides, key, expected):
    write_files(tmp_path, LAYOUTS[layout] | {"0/notes.txt": b"x"})
    lines = ["+dataset=directory", f"dataset.root={tmp_path}", *overrides]
    config = Composer().load_configuration(ROOT_CONFIG, lines, RunMode.RUN, from_shell=False)
    assert OmegaConf.select(config.dataset, key) == expected


def test_get_sample_follows_added_files_and_an_edited_join(tmp_path, monkeypatch):
    monkeypatch.setattr("ocldata.datasets.lookup._MAX_CHECK_FRACTION", np.inf)
    write_classes(directory := tmp_path / "images")
    (table := tmp_path / "side.csv").write_text("__key__,score\ntrain/a/0,1.5\n")
    datamodule = open_training(directory, joins=[{"path": table, "required": False}])
    assert datamodule.get_sample("train", "train/a/0")["score"] == 1.5
    table.write_text("__key__,score\ntrain/a/0,2.5\n")
    assert datamodule.get_sample("train", "train/a/0")["score"] == 2.5
    write_files(directory, {"b/new.bmp": encode_bmp(0)})
    assert datamodule.get_sample("train", "train/b/new")["label"] == 1


def test_class_names_are_unknown_if_metadata_replaces_the_labels_of_one_split(tmp_path):
    write_classes(tmp_path / "train", 2), write_classes(tmp_path / "val", 2)
    (tmp_path / "train/metadata.csv").write_text("file_name,label\na/0.bmp,1\nb/1.bmp,0\n")
    assert DirectoryDataModule(tmp_path).class_names is None
    assert DirectoryDataModule(tmp_path, metadata="off").class_names == ["a", "b"]


def test_directory_config_takes_new_arguments_and_refuses_mistyped_keys(tmp_path):
    write_classes(tmp_path)
    lines = ["+dataset=directory", f"dataset.root={tmp_path}", "trainer.max_steps=3", "dataset.dtypes.label=int32"]
    config = Composer().load_configuration(ROOT_CONFIG, lines, RunMode.RUN, from_shell=False)
    assert (config.trainer.max_steps, config.dataset.dtypes.label) == (3, "int32")
    with pytest.raises(ConfigError, match="t10_resize"):
        ocldata.load_datamodule("directory", [lines[1], "dataset.train_transforms.t10_resise.size=8"])
