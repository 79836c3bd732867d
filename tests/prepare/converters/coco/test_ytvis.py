import numpy as np
import pytest
from pycocotools import mask as run_lengths

from ocldata import load_datamodule
from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.prepare.converters.coco import ytvis
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    create_zip,
    encode_image,
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

# [T,K,H,W]: track 0 is absent in frame 1, track 1 is a crowd, and track 2 overlaps track 0 in frame 0.
MASKS = np.zeros((4, 3, 6, 8), np.uint8)
MASKS[[0, 2, 3], 0, 1:3, 1:5] = MASKS[:, 1, :, 7] = MASKS[0, 2, 2:4, 4:6] = MASKS[1:, 2, 4:, 2:4] = 1


def create_listing(frame_counts, **changes):
    """Videos in descending order of id. Those of four frames have tracks, one for each encoding of a mask."""
    compressed = [run_lengths.encode(np.asfortranarray(mask))["counts"].decode() for mask in MASKS[:, 2]]
    polygon = [[1, 1, 5, 1, 5, 3, 1, 3]]
    tracks = [
        {"segmentations": [polygon, None, polygon, polygon], "bboxes": [[1, 1, 4, 2.5], None] + [[1, 1, 4, 2]] * 2},
        {"segmentations": [{"size": [6, 8], "counts": [42, 6]}] * 4, "iscrowd": 1},
        {"segmentations": [{"size": [6, 8], "counts": counts} for counts in compressed]},
    ]
    listing = {"videos": [], "annotations": []}
    for video_id, count in zip(range(len(frame_counts), 0, -1), frame_counts, strict=True):
        names = [f"v{video_id}/{5 * index:05}.jpg" for index in range(count)]
        listing["videos"].append({"id": video_id, "height": 6, "width": 8, "length": count, "file_names": names})
        for index, track in enumerate(tracks if count == 4 else []):
            listing["annotations"].append(
                {"id": index, "video_id": video_id, "category_id": 40 - index} | track | changes
            )
    return listing


def create_frames(listing, directory="train", orientation=None):
    names = [name for video in listing["videos"] for name in ["v1/00001.jpg", *video["file_names"]]]
    return {
        f"{directory}/JPEGImages/{name}": encode_image(generate_noise(int(name[-9:-4])), "JPEG", orientation)
        for name in names
    }


def test_annotation_file_may_exceed_the_member_limit(tmp_path, monkeypatch):
    listing = create_listing([4, 4]) | {"info": "x" * 2**17}
    source = write_files(tmp_path / "in", create_frames(listing) | {"train/instances.json": listing})
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "64K")
    assert prepare_dataset("ytvis2021", tmp_path / "out", source=source).counts == {"train": 1, "val": 1}


def test_tracks_keep_their_index_and_frames_their_bytes(tmp_path, monkeypatch):
    listing = create_listing([4, 3, 5, 4])
    files = create_frames(listing) | {"train/instances.json": listing}
    unlabeled = create_frames(listing, "valid") | {"valid/instances.json": {"videos": listing["videos"]}}
    source = write_files(tmp_path / "in", files | unlabeled)
    assert prepare_dataset("ytvis2021", tmp_path / "a", source=source).counts == {"train": 3, "val": 1}
    sample = read_split(tmp_path / "a/ytvis2021/val")["1"]
    assert [sample[f"video.{index:05}.jpg"] for index in range(4)] == [
        files[f"train/JPEGImages/v1/{5 * index:05}.jpg"] for index in range(4)
    ]
    ids = MASKS[:, 0] + 3 * MASKS[:, 2]
    ids[0, 2, 4] = 255
    for index in range(4):
        frame = {f"instance_mask.{index:05}": MASKS[index, ..., None], f"mask.{index:05}": ids[index, ..., None]}
        assert_arrays_equal(sample, frame)
    assert_arrays_equal(sample, {"instance_category": np.int64([40, 39, 38]), "instance_is_crowd": np.bool([0, 1, 0])})
    assert sample["boxes"][:2].tolist() == [
        [[1, 1, 5, 3.5], [7, 0, 8, 6], [4, 2, 6, 4]],
        [[-1] * 4, [7, 0, 8, 6], [2, 4, 4, 6]],
    ]
    assert (sample["frame_count"], sample["fps"]) == (4, 6)

    prepare_dataset(
        "ytvis2021", tmp_path / "b", source=write_files(tmp_path / "zips", {"train.zip": create_zip(files)})
    )
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")

    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "a"))
    sizes = [f"dataset.eval_transforms.{step}.size=6" for step in ("t10_resize", "t20_crop")]
    datamodule = load_datamodule("ytvis2021", ["dataset.num_workers=0", "dataset.batch_size=1", *sizes])
    (batch,) = datamodule.val_dataloader()
    np.testing.assert_array_equal(batch["mask"][0], ids[:, None, :, 1:7] == np.arange(4)[:, None, None])
    # The video of three frames is shorter than the window.
    assert sorted(batch["__key__"][0][0] for batch in datamodule.train_dataloader()) == ["2", "4"]


def test_source_may_hold_both_frame_archives(tmp_path):
    listing = create_listing([4, 4])
    files = {f"{name}.zip": create_zip(create_frames(listing, name)) for name in ("train", "train_all_frames")}
    source = write_files(tmp_path / "in", files | {"train.json": listing})
    assert prepare_dataset("ytvis2019", tmp_path, source=source).counts == {"train": 1, "val": 1}


def test_layout_of_2019_and_exif_orientation(tmp_path):
    listing = create_listing([4, 4])
    files = {"train.json": listing, "train_all_frames.zip": create_zip(create_frames(listing, "train_all_frames", 6))}
    prepare_dataset("ytvis2019", tmp_path, source=write_files(tmp_path / "in", files))
    sample = read_split(tmp_path / "ytvis2019/val")["1"]
    assert_arrays_equal(sample, {"instance_mask.00002": np.rot90(MASKS[2], -1, axes=(1, 2))[..., None]})
    assert sample["boxes"][2, 0].tolist() == [3, 1, 5, 5]


@pytest.mark.parametrize(
    ("year", "count", "expected"),
    [
        (2021, 2_985, {"train": range(2_685), "val": range(2_685, 2_985)}),
        (2019, 2_238, {"train": range(1_838), "val": range(1_838, 2_038), "test": range(2_038, 2_238)}),
        (2019, 23, {"train": range(19), "val": range(19, 21), "test": range(21, 23)}),
        (2021, 1, {"train": range(1), "val": range(0)}),
    ],
)
def test_last_videos_are_held_out(year, count, expected):
    assert ytvis.split_videos(range(count), ytvis.SIZES_BY_YEAR[year]) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segmentations": [None]}, "video 1: track 0 does not have 4 'segmentations'"),
        ({"segmentations": [{"size": [6, 8], "counts": [5]}] * 4}, "video 1, track 0, frame 0: the run lengths do not"),
        ({"category_id": "cat"}, "'category_id' is 'cat'"),
    ],
)
def test_invalid_track_raises(tmp_path, changes, message):
    listing = create_listing([4], **changes)
    source = write_files(tmp_path / "in", create_frames(listing) | {"train.json": listing})
    with pytest.raises(DataError, match=message):
        prepare_dataset("ytvis2019", tmp_path, source=source)


def test_missing_data_names_the_source(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"pass --source .* needs an account"):
        prepare_dataset("ytvis2019", tmp_path)
    with pytest.raises(MissingDataError, match=r"lists 'v1/00000\.jpg', which is not in"):
        prepare_dataset("ytvis2019", tmp_path, source=write_files(tmp_path / "in", {"train.json": create_listing([4])}))
    with pytest.raises(MissingDataError, match=r"ocldata prepare ytvis2019 --source PATH$"):
        load_datamodule("ytvis2019")
