import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocldata.errors import ConfigError, SampleError
from ocldata.transforms.slices import SampleConsecutive, SampleSlices, SpatialSlidingWindow, SplitConsecutive

array_types = pytest.mark.parametrize("convert", [np.asarray, torch.tensor])


def create_clip(length, key="7", convert=np.asarray):
    video = np.arange(length * 6).reshape(length, 2, 3)
    video.flags.writeable = False
    return {"__key__": key, "video": convert(video), "time": convert(np.arange(length)), "label": "x"}


def get_key_suffixes(parts):
    return [int(part["__key__"].rsplit("_", 1)[1]) for part in parts]


@array_types
@pytest.mark.parametrize("count", [9, -1])
def test_an_integer_key_gets_the_slices_that_oclf_picks(convert, count):
    sample, transform = create_clip(24, "000017", convert), SampleSlices(count, ["video", "time"], seed=457834752)
    parts = transform.split(sample, epoch=5)
    expected = random.Random(17 + 457834752).sample(range(24), 9 if count == 9 else 24)
    assert [part["__key__"] for part in parts] == [f"000017_{index}" for index in expected]
    for part, index in zip(parts, expected, strict=True):
        assert (part["time"], part["label"]) == (index, "x")
        np.testing.assert_array_equal(part["video"], sample["video"][index])
        assert np.shares_memory(np.asarray(part["video"]), np.asarray(sample["video"]))
    assert transform.count((24, 2, 3)) == len(parts)
    assert transform.is_deterministic and transform.fixed_count == (9 if count == 9 else None)
    assert sample["__key__"] == "000017" and len(sample["video"]) == 24


def test_other_keys_get_the_same_slices_in_every_process():
    transform = SampleSlices(3, "video", seed=0)
    # XXH64 of "a", from the algorithm's published test values.
    assert get_key_suffixes(transform([create_clip(50, "a")])) == random.Random(0xD24EC4F1A98C6E5B).sample(range(50), 3)
    assert len({tuple(get_key_suffixes(transform([create_clip(50, key)]))) for key in ("a", "b/é", "\udcff")}) == 3


@pytest.mark.parametrize("dim", [2, -1])
def test_slices_along_another_axis(dim):
    sample = create_clip(4)
    parts = SampleSlices(-1, "video", dim=dim).split(sample, 0)
    assert sorted(get_key_suffixes(parts)) == [0, 1, 2]
    for part, index in zip(parts, get_key_suffixes(parts), strict=True):
        np.testing.assert_array_equal(part["video"], sample["video"][..., index])


@given(st.integers(1, 8), st.integers(0, 20), st.integers(0, 3), st.text(max_size=4))
def test_per_epoch_sees_everything_in_each_cycle(count, extra, cycle, key):
    length, transform = count + extra, SampleSlices(count, "video", per_epoch=True)
    epochs = -(-length // count)
    chosen = [
        get_key_suffixes(transform.split(create_clip(length, key), cycle * epochs + turn)) for turn in range(epochs)
    ]
    assert all(len(set(indices)) == count for indices in chosen)
    assert {index for indices in chosen for index in indices} == set(range(length))
    assert transform.random and not transform.is_deterministic


@given(st.integers(0, 20), st.integers(1, 7), st.booleans(), st.sampled_from([np.asarray, torch.tensor]))
def test_chunks_follow_each_other(length, size, drop_last, convert):
    transform = SplitConsecutive(size, ["video", "time"], drop_last=drop_last)
    parts = transform.split(create_clip(length, convert=convert), 0)
    expected = [[time for time in range(length) if time // size == chunk] for chunk in range(length)]
    expected = [chunk for chunk in expected if len(chunk) >= (size if drop_last else 1)]
    assert [part["time"].tolist() for part in parts] == expected
    assert get_key_suffixes(parts) == list(range(transform.count((length, 2, 3))))


@array_types
@pytest.mark.parametrize("length", [9, 11])
def test_a_random_chunk_can_be_any_whole_one(convert, length):
    parts = [
        SampleConsecutive(3, ["video", "time"]).apply(create_clip(length, convert=convert), seed) for seed in range(30)
    ]
    found = {(part["__key__"], *part["time"].tolist()) for part in parts}
    assert found == {("7_0", 0, 1, 2), ("7_1", 3, 4, 5), ("7_2", 6, 7, 8)}


@pytest.mark.parametrize(
    ("transform", "sample", "message"),
    [
        (SampleSlices(5, "video"), create_clip(4), "'video' is too short: it has 4 frames, and 5"),
        (SampleConsecutive(5, "video"), create_clip(4), "too short"),
        (
            SplitConsecutive(2, ["video", "time"]),
            {**create_clip(4), "time": np.arange(6)},
            "'video' has 4, 'time' has 6",
        ),
        (SampleSlices(1, "time", dim=1), create_clip(4), "has no dim 1"),
        (SampleSlices(1, "label"), create_clip(4), "'label' must be an array"),
        (SampleSlices(1, "film"), create_clip(4), "'film' is missing"),
        (SpatialSlidingWindow((2, 3), (2, 3), (0, 0, 0, 0), "video"), create_clip(4), "add 2 to the bottom padding"),
        (SpatialSlidingWindow((3, 2), (3, 2), (0, 0, 0, 0), "video"), create_clip(4), "add 1 to the right padding"),
        (SpatialSlidingWindow((2, 2), (2, 2), (0, 0, 0, 0), "video", 3), create_clip(4), "gives 2 windows"),
        (SpatialSlidingWindow((2, 2), (2, 2), (0,) * 4, ["video", "a"]), {**create_clip(4), "a": np.eye(2)}, "differ"),
    ],
)
def test_bad_samples(transform, sample, message):
    with pytest.raises(SampleError, match=message):
        list(transform([sample]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SampleSlices(0, "video"), "n_slices_per_input"),
        (lambda: SplitConsecutive(2, []), "fields"),
        (lambda: SampleConsecutive(2.5, "video"), "n_consecutive"),
        (lambda: SpatialSlidingWindow(2, (2, 2), (0, 0, 0, 0), "image"), "window_size"),
        (lambda: SpatialSlidingWindow((2, 2), (2, 2), (0, 0), "image"), "left, top, right, bottom"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@array_types
def test_windows_go_row_by_row_with_unpadded_keys(convert):
    image = np.arange(1, 1 + 2 * 5 * 6 * 3, dtype=np.uint8).reshape(2, 5, 6, 3)
    sample = {
        "__key__": "k",
        "video": convert(image),
        "mask": convert(image[0, ..., 0]),
        "flow": convert(image[..., :2]),
    }
    transform = SpatialSlidingWindow((4, 3), (4, 3), (2, 1, 0, 0), ["video", "mask", "flow"], expected_n_windows=4)
    parts = transform.split(sample, 0)
    assert [part["__key__"] for part in parts] == ["k_-2_-1", "k_2_-1", "k_-2_2", "k_2_2"]
    canvas = np.zeros((2, 6, 8, 3), np.uint8)
    canvas[:, 1:, 2:] = image
    for part, (x, y) in zip(parts, [(0, 0), (4, 0), (0, 3), (4, 3)], strict=True):
        window = canvas[:, y : y + 3, x : x + 4]
        for field, expected in {"video": window, "mask": window[0, ..., :1], "flow": window[..., :2]}.items():
            assert type(part[field]) is type(sample[field])
            np.testing.assert_array_equal(np.asarray(part[field]), expected, strict=True)


def test_overlapping_windows_are_views():
    image = np.arange(6 * 8 * 3).reshape(6, 8, 3)
    transform = SpatialSlidingWindow((4, 4), (2, 2), (0, 0, 0, 0), "image")
    windows = [part["image"] for part in transform([{"__key__": "k", "image": image}])]
    expected = np.lib.stride_tricks.sliding_window_view(image, (4, 4, 3))[::2, ::2].reshape(-1, 4, 4, 3)
    np.testing.assert_array_equal(windows, expected)
    assert transform.count(image.shape) == 6 and all(np.shares_memory(window, image) for window in windows)
