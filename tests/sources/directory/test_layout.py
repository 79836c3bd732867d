import argparse
import shlex
import unicodedata

import pytest
from braceexpand import braceexpand
from hypothesis import assume, given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from ocldata.errors import ConfigError, DataError
from ocldata.sources.directory import resolve_layout
from tests.support.prepared import write_files


def expand_paths(patterns):
    return [path for pattern in patterns.split() for path in braceexpand(pattern)]


def list_samples(layout):
    return [(split, sample) for split, samples in layout.splits.items() for sample in samples]


CLASS_NAMES = ["cat", "Cat", "dog", "10", "9", "é", "train_station", "test tube", "mask", "no_mask", "a.b"]


@given(
    st.sets(st.sampled_from(CLASS_NAMES), min_size=2), st.sets(st.sampled_from(["", "a/", "a/b/", "c/"]), min_size=1)
)
def test_plain_tree_equals_image_folder(tmp_path_factory, classes, subdirectories):
    assume(classes != {"train_station", "test tube"})  # These alone may be splits.
    paths = [f"{name}/{directory}{index}.jpg" for name in classes for directory in subdirectories for index in (9, 10)]
    root = write_files(tmp_path_factory.mktemp("tree"), dict.fromkeys(paths, b""))
    expected, layout = ImageFolder(root), resolve_layout(paths)
    assert layout.classes == expected.classes
    assert {str(root / sample.path): sample.label for sample in layout.splits["train"]} == dict(expected.samples)


@pytest.mark.parametrize(
    "pattern",
    [
        "pets/{train,val,test}/{cat,dog}",
        "a/b/{Training,Validation,Testing}/{cat,dog}",
        "{train2017,dev,test_set}/{cat,dog}",
        "{train,valid,test}/pets/{cat,dog}",
        "{train/train,val/val,test/test}/{cat,dog}",
        "pets_{train,val,test}/{cat,dog}",
        "images/{train,val,test}/{cat,dog}",
        "{train,val,test}/images/{cat,dog}",
        "{train,val,test}_images/{cat,dog}",
        "{cat,dog}/{train,val,test}",
        "{trn,val,tst}/{cat,dog}",
    ],
)
def test_splits_and_classes_are_found(pattern):
    layout = resolve_layout(expand_paths(f"{pattern}/0.jpg"))
    assert layout.classes == ["cat", "dog"]
    assert [(split, sample.key, sample.label) for split, sample in list_samples(layout)] == [
        (split, f"{split}/{name}/0", label)
        for split in ("train", "val", "test")
        for label, name in enumerate(layout.classes)
    ]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("voc/JPEGImages/{split}/{stem}.jpg", "voc/SegmentationClass/{split}/{stem}.png"),
        ("{split}/images/{stem}.png", "{split}/labels/{stem}.png"),
        ("img_dir/{split}/{stem}.png", "ann_dir/{split}/{stem}.npy"),
        ("images/{split}/{stem}.jpg", "annotations/trimaps/{split}/{stem}.png"),
        ("{split}/{stem}.jpg", "{split}_masks/{stem}_mask.gif"),
        ("{split}/{stem}.png", "{split}annot/{stem}.png"),
        ("{split}/{stem}.png", "{split}/masks/{stem}.png"),
        ("{split}/rgb/{stem}.png", "{split}/Ground Truth/{stem}.png"),
        ("{split}/{split}{stem}.jpg", "masks/{split}{stem}.png"),
        ("{split}/{stem}.jpg", "{split}/{stem}_mask.png"),
        ("{split}/img_{stem}.png", "{split}/mask_{stem}.png"),
    ],
)
def test_masks_are_paired(image, mask):
    fields = [{"split": split, "stem": stem} for split in ("train", "val") for stem in "01"]
    expected = [(item["split"], image.format(**item), mask.format(**item)) for item in fields]
    layout = resolve_layout(path for _, *paths in expected for path in paths)
    assert [(split, sample.path, sample.mask_path) for split, sample in list_samples(layout)] == expected
    assert layout.classes == layout.skipped_paths == []


@pytest.mark.parametrize(
    ("patterns", "classes", "labels"),
    [
        ("train/{cat,dog}/0.jpg val/0.jpg", ["cat", "dog"], [0, 1, None]),
        ("train/{cat,dog}/images/0.jpg val/images/0.jpg test/unknown/0.jpg", ["cat", "dog"], [0, 1, None, None]),
        ("train/{cat,dog}/0.jpg val/dog/a/0.jpg", ["cat", "dog"], [0, 1, 1]),
        ("train/{cat,dog}/0.jpg val/{ant,dog}/0.jpg", ["cat", "dog", "ant"], [0, 1, 2, 1]),
        ("train/{café,a_b}/0.jpg val/{Café,A-B}/0.jpg", ["a_b", "café"], [0, 1, 0, 1]),
        (f"train/{{a,é}}/0.jpg val/{unicodedata.normalize('NFD', 'É')}/0.jpg", ["a", "é"], [0, 1, 1]),
        ("{train,val}/{A,a}/0.jpg", ["A", "a"], [0, 1, 0, 1]),
        ("{train,val}/{bus,train}/0.jpg", ["bus", "train"], [0, 1, 0, 1]),
        ("pets/{cat,dog}/0.jpg", ["cat", "dog"], [0, 1]),
        ("{masks,no_masks}/0.png", ["masks", "no_masks"], [0, 1]),
        ("{hats,masks,shoes}/0.png", ["hats", "masks", "shoes"], [0, 1, 2]),
        ("{,masks/}{cat,dog}/0.png", ["cat", "dog"], [0, 1]),
    ],
)
def test_labels(patterns, classes, labels):
    layout = resolve_layout(expand_paths(patterns))
    assert (layout.classes, [sample.label for _, sample in list_samples(layout)]) == (classes, labels)


@pytest.mark.parametrize(
    "patterns",
    [
        "{bus,car,train}/0.jpg",
        "{cars_train,holdout_test}/{cat,dog}/0.jpg",
        "pets/{train,val,extra}/{cat,dog}/0.jpg",
        "{train,val,dev}/{cat,dog}/0.jpg",
        "{train,val}/{cat,dog}/0.jpg cover.jpg",
        "{cat,dog}/0.jpg cover.jpg",
        "train/{cat/,dog/,}0.jpg val/cat/0.jpg",
        "{bottle,cable}/{train,test}/{good,broken}/0.png",
        "{train/{train,val},test}/{cat,dog}/0.jpg",
        "{cells,masks}/{0,1}.png",
        "{rgb,semantic}/{0,1}.png",
        "{train,val}/{pics/0.jpg,alpha/0.png}",
        "{train,val}/{images,outlines}/0.png",
        "{images,depth,masks}/0.png",
        "JPEGImages/0.jpg Segmentation{Class,Object}/0.png",
        "{images,labels,masks}/{train,val}/0.png",
        "{0,1}.{jpg,png}",
        "train/{0,1}.{jpg,png} test/2.jpg",
    ],
)
def test_ambiguous_layout_raises_and_each_suggested_option_selects_another_reading(patterns):
    with pytest.raises(DataError, match="ambiguous") as error:
        resolve_layout(expand_paths(patterns))
    parser = argparse.ArgumentParser()
    for option in ("--layout", "--mask-layout"):
        parser.add_argument(option, action="append", default=[])
    suggestions = [shlex.split(line.rpartition(": ")[2]) for line in str(error.value).splitlines()[1:]]
    layouts = [resolve_layout(expand_paths(patterns), **vars(parser.parse_args(words))) for words in suggestions]
    assert len(set(map(repr, layouts))) == len(layouts) >= 2


def test_patterns_select_splits_and_file_names():
    paths = expand_paths("left/{train,holdout}/bonn/0_left.png gt/{train,holdout}/bonn/0_{color,ids}.png")
    layout = resolve_layout(
        paths,
        layout=["left/{split}/*/*_left.png", "val=left/holdout/*/*_left.png"],
        mask_layout=["gt/{split}/*/*_ids.png", "val=gt/holdout/*/*_ids.png"],
    )
    assert [(split, sample.key, sample.mask_path) for split, sample in list_samples(layout)] == [
        ("train", "train/bonn/0", "gt/train/bonn/0_ids.png"),
        ("val", "val/bonn/0", "gt/holdout/bonn/0_ids.png"),
    ]
    assert layout.skipped_paths == expand_paths("gt/{holdout,train}/bonn/0_color.png")
    with pytest.raises(ConfigError, match="once each"):
        resolve_layout(paths, layout=["{label}"])


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("train/{AB,ab}/0.jpg val/Ab/0.jpg", "may be any of"),
        ("images/{cat,dog}/0.jpg masks/0.png", "mask of both"),
        ("rgb/0.png masks/m0.png", "has no mask"),
        ("{photos,masks}/0.jpg", "is a JPEG"),
        ("{a,b}{,_mask}.jpg", "named as masks"),
        ("{a,b}_{sat.jpg,mask.png}", "named as masks"),
        ("images/0.jpg masks/0.{png,npy}", "masks of the same file"),
    ],
)
def test_inconsistent_layout_raises(patterns, message):
    with pytest.raises(DataError, match=message):
        resolve_layout(expand_paths(patterns))
