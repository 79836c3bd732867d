"""The video transforms on numbered frames and arrays, with `fps` and `aligned_fields`."""

import io
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from ocldata.errors import ConfigError, SampleError
from ocldata.loading import build_loader
from ocldata.sources.shards import ShardSource
from ocldata.transforms import (
    CenterCrop,
    DecodeRandomStridedWindow,
    DecodeRandomWindow,
    Map,
    Normalize,
    OneHotMasks,
    RandomHorizontalFlip,
    VideoDecoder,
)
from tests.support.clips import create_clip_members, create_frame, create_ids, encode_frame
from tests.support.tars import write_shards, write_tar

NUMBERS = [range(12), range(1, 12), range(0, 35, 5), [8, 9, 10, 99, 100]]


def load_batches(directory, *transforms, **options):
    source = ShardSource(str(directory), decode={"mask": "labels"})
    chain = {f"t{index}": transform for index, transform in enumerate(transforms)}
    with closing(build_loader(source, "val", eval_transforms=chain, **{"batch_size": 1, **options})) as loader:
        return list(loader)


def decode_indices(transform, numbers, seed=0, **fields):
    sample = {"__key__": "a", **{f"video.{number}": create_frame(0, number) for number in numbers}, **fields}
    result = transform.apply(sample, seed)
    indices = result["decoded_indices"].tolist()
    np.testing.assert_array_equal(result["video"], [create_frame(0, numbers[index]) for index in indices])
    return indices


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    members = [
        (f"{clip}.{suffix}", value)
        for clip, numbers in enumerate(NUMBERS)
        for suffix, value in create_clip_members(clip, numbers).items()
    ]
    random.Random(0).shuffle(members)
    return write_tar(tmp_path_factory.mktemp("clips") / "0.tar", members)


@pytest.mark.parametrize("executor", ["inline", "threads", "processes"])
def test_windows_with_masks_and_boxes_pass_the_geometric_transforms(shards, executor):
    fields = {"images": "video", "masks": ["mask", "instance_mask"], "boxes": "boxes"}
    (batch,) = load_batches(
        shards,
        DecodeRandomWindow(3, "video", stride=2, aligned_fields=["mask", "instance_mask", "boxes"]),
        CenterCrop([8, 16], **fields),
        RandomHorizontalFlip(1, **fields),
        OneHotMasks(classes=3),
        Normalize("video", 0, 1),
        batch_size=4,
        executor=executor,
    )
    assert set(batch) == {"__key__", "batch_size", "video", "mask", "instance_mask", "boxes", "decoded_indices"}
    for row, key in enumerate(batch["__key__"]):
        clip, start = map(int, key.split("_"))
        indices = [start, start + 2, start + 4]
        assert batch["decoded_indices"][row].tolist() == indices
        frames = np.stack([create_frame(clip, NUMBERS[clip][index]) for index in indices])[:, 2:10, ::-1]
        ids = np.stack([create_ids(clip, NUMBERS[clip][index]) for index in indices])[:, 2:10, ::-1]
        masks = (ids == np.arange(3)).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(batch["video"][row], frames.transpose(0, 3, 1, 2) / 255, atol=1e-6)
        np.testing.assert_array_equal(batch["mask"][row], masks)
        np.testing.assert_array_equal(batch["instance_mask"][row][..., 0], masks[:, 1:])
        assert batch["boxes"][row].tolist() == [[[0, 0, 16 - index, 4]] for index in indices]


def test_whole_clips_of_different_lengths_also_from_the_cache(shards):
    for _ in range(2):
        for batch in load_batches(shards, VideoDecoder("video", aligned_fields="mask")):
            clip = int(batch["__key__"][0])
            np.testing.assert_array_equal(batch["video"][0], [create_frame(clip, number) for number in NUMBERS[clip]])
            np.testing.assert_array_equal(batch["mask"][0], [create_ids(clip, number) for number in NUMBERS[clip]])


def test_numbered_fields_stay_fields_without_a_video_transform(tmp_path):
    write_shards(tmp_path, [1], lambda clip: create_clip_members(clip, [0, 1]))
    assert {"video.0", "video.1"} <= set(load_batches(tmp_path)[0])
    assert set(load_batches(tmp_path, fields=["video"])[0]) == {"__key__", "batch_size", "video.0", "video.1"}
    (batch,) = load_batches(tmp_path, Map(lambda sample: sample, fields=["video.1"]))
    assert set(batch) == {"__key__", "batch_size", "video.1"}
    np.testing.assert_array_equal(batch["video.1"][0], create_frame(0, 1))


def test_jpeg_frames_are_resized_as_by_pillow(tmp_path):
    files = [encode_frame(create_frame(0, number, (32, 48)) // 2 + 64, "JPEG") for number in range(3)]
    write_tar(tmp_path / "0.tar", [(f"a.video.{number:05d}.jpg", file) for number, file in enumerate(files)])
    for options, size in [({}, (48, 32)), ({"width": 24, "height": 8}, (24, 8)), ({"width": 12}, (12, 32))]:
        (batch,) = load_batches(tmp_path, VideoDecoder("video", video_reader_kwargs=options))
        expected = [np.asarray(Image.open(io.BytesIO(file)).resize(size, Image.Resampling.BICUBIC)) for file in files]
        np.testing.assert_allclose(batch["video"][0].int(), expected, atol=2)


def test_stacked_jpegs_equal_single_ones_whatever_their_headers(tmp_path):
    def encode_jpeg(number, mode="RGB", size=(16, 16), **options):
        Image.fromarray(create_frame(0, number, size)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        return file.getvalue()

    exif = Image.Exif()
    exif[0x0112] = 3
    options = [{}, {}, {"optimize": True}, {"exif": exif}, {"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}, {}]
    files = [encode_jpeg(number, **one) for number, one in enumerate(options)]
    files += [files[0].replace(b"\xff\xda", b"stray\xff\xda"), files[1][:-100], encode_jpeg(0, size=(8, 16))]
    shard = write_tar(tmp_path / "0.tar", [(f"a.video.{number}.jpg", file) for number, file in enumerate(files)])
    sequence = next(ShardSource(str(shard)).read(np.arange(1), ("video",)))["video"]
    for indices in [list(range(9)), [0, 0, 1, 1], [3, 7], [6, 7]]:
        np.testing.assert_array_equal(sequence.stack_frames(indices, 2**20), list(sequence.decode_frames(indices)))
    for index, message in [(9, r"'video\.9' cannot be decoded"), (10, "differ in size")]:
        with pytest.raises(SampleError, match=message):
            sequence.stack_frames([0, index], 2**20)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"video.1.png": encode_frame(create_frame(0, 0, (12, 8)))},
            r"'video' differ in size.*frame 1 is uint8 \[12, 8",
        ),
        ({"video.1.png": b"damaged"}, r"'video\.1' cannot be decoded"),
        ({"mask.2.png": None}, "'video' has 3, 'mask' has 2"),
        ({"boxes.npy": np.zeros((4, 1, 4))}, "'video' has 3.*'boxes' has 4"),
        ({"boxes.npy": np.float32(1)}, "'boxes' does not hold an array or a list"),
        ({"boxes.npy": None}, "'boxes' is missing"),
        ({"mask.2.png": None, "mask.7.png": encode_frame(create_ids(0, 0))}, "'mask' has the frame number 7 where"),
        (
            {"video.2.png": None, "video.01.png": encode_frame(create_frame(0, 0))},
            "two members with the frame number 1",
        ),
        ({"video.2.png": None, "mask.2.png": None, "boxes.npy": np.zeros((2, 1, 4))}, "has 2 frames, and 3 are needed"),
    ],
)
def test_bad_clips_name_the_key_and_the_field_and_can_be_skipped(tmp_path, changes, message):
    def create_members(clip):
        members = create_clip_members(clip, range(3)) | (changes if clip == 1 else {})
        return {suffix: value for suffix, value in members.items() if value is not None}

    write_shards(tmp_path, [2], create_members)
    window = DecodeRandomWindow(3, "video", aligned_fields=["mask", "boxes"])
    with pytest.raises(SampleError, match=f"key '1'.*{message}"):
        load_batches(tmp_path, window)
    assert load_batches(tmp_path, window, on_error="skip", batch_size=2)[0]["__key__"] == ["0_0"]


def test_a_clip_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "2K")
    for transform in [VideoDecoder("video"), VideoDecoder("video", fps=1e12, frame_rate=1)]:
        with pytest.raises(SampleError, match="OCLDATA_MEMBER_LIMIT"):
            decode_indices(transform, range(5))


def test_fps_uses_frame_numbers_as_time():
    assert decode_indices(VideoDecoder("video", fps=10, frame_rate=30), range(1, 11)) == [0, 3, 6, 9]
    assert decode_indices(VideoDecoder("video", fps=3), range(0, 30, 5), fps=30) == [0, 2, 4]
    assert decode_indices(VideoDecoder("video", fps=6, frame_rate="rate"), [0, 1], rate=np.int64(3)) == [0, 0, 1, 1]
    assert decode_indices(VideoDecoder("video", fps=1, frame_rate=2), [0, 1, 2, 7, 8]) == [0, 2, 2, 2, 4]
    assert decode_indices(VideoDecoder("video", stride=2, fps=10, frame_rate=30), range(10)) == [0, 6]
    assert decode_indices(VideoDecoder("video", fps=10, frame_rate=30), [4]) == [0]
    for window_type, starts in [(DecodeRandomWindow, range(9)), (DecodeRandomStridedWindow, [0, 6])]:
        window = window_type(2, "video", fps=10, frame_rate=30)
        windows = {tuple(decode_indices(window, range(12), seed)) for seed in range(60)}
        assert windows == {(start, start + 3) for start in starts}


def test_fps_errors():
    with pytest.raises(ConfigError, match=r"frame rate of field 'video'.*no field 'fps'"):
        decode_indices(VideoDecoder("video", fps=5), range(3))
    for rate in [0, "30", [1, 2], None]:
        with pytest.raises(SampleError, match="'fps' must hold the frame rate"):
            decode_indices(VideoDecoder("video", fps=5), range(3), fps=rate)
    with pytest.raises(SampleError, match="it has 2 frames at fps=5, and 3 are needed"):
        decode_indices(DecodeRandomWindow(3, "video", fps=5, frame_rate=30), range(12))
    for options in [{"fps": 0}, {"fps": "5"}, {"frame_rate": -1}, {"aligned_fields": "video"}]:
        with pytest.raises(ConfigError, match=next(iter(options))):
            VideoDecoder("video", **options)


def test_arrays_tensors_and_lists_are_cut_alike():
    video = np.stack([create_frame(0, number) for number in range(4)])
    sample = {"video": video, "time": torch.arange(4), "names": list("abcd"), **{f"label.{n}": n for n in range(4)}}
    (result,) = VideoDecoder("video", stride=3, aligned_fields=["time", "names", "label"])([sample])
    np.testing.assert_array_equal(result["video"], video[::3])
    assert (result["time"].tolist(), result["names"], result["label"]) == ([0, 3], ["a", "d"], [0, 3])


def test_clips_with_dotted_names_keep_them(tmp_path):
    names = ["camera.left", "camera.right"]
    members = [(f"0.{name}.{n}.png", encode_frame(create_frame(i, n))) for i, name in enumerate(names) for n in (0, 1)]
    source, transforms = ShardSource(write_tar(tmp_path / "0.tar", members)), {"t0": VideoDecoder(names)}
    with closing(build_loader(source, "val", eval_transforms=transforms)) as loader:
        (batch,) = loader
        assert set(loader.plan.infer_schemas()[-1]) - {"__key__"} == {*names, "decoded_indices"}
    for clip, name in enumerate(names):
        np.testing.assert_array_equal(batch[name][0], [create_frame(clip, 0), create_frame(clip, 1)])


@pytest.mark.parametrize("transform", [OneHotMasks(classes="auto"), CenterCrop(8, images="video", masks="mask")])
def test_masks_that_were_decoded_as_rgb_are_refused(shards, transform):
    transforms = {"t0": DecodeRandomWindow(3, "video", aligned_fields="mask"), "t1": transform}
    with (
        closing(build_loader(ShardSource(shards), "val", eval_transforms=transforms)) as loader,
        pytest.raises(SampleError, match=r"set decode: \{mask: labels\}"),
    ):
        list(loader)


def test_a_missing_field_error_counts_numbered_fields(shards):
    with pytest.raises(SampleError, match=r"'mask' is missing.* mask\.N \(\d+ frames .*aligned_fields") as raised:
        load_batches(shards, DecodeRandomWindow(3, "video"), OneHotMasks(classes=3))
    assert "mask.1" not in str(raised.value)
