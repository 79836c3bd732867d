import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import av
import numpy as np
import pytest
import torch
from PIL import Image

from ocldata.errors import ConfigError, SampleError
from ocldata.sources.codecs.clip import Clip
from ocldata.transforms.video import DecodeRandomStridedWindow, DecodeRandomWindow, VideoDecoder

LENGTH = 30
B_FRAMES = "keyint=8:bframes=3:b-adapt=0:scenecut=0"
KINDS = {
    "b-frames": ("mp4", "libx264", {"x264-params": B_FRAMES}),
    "open GOP": ("mp4", "libx264", {"x264-params": f"{B_FRAMES}:open-gop=1:keyint=7"}),
    "gradual refresh": ("mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0:scenecut=0"}),
    "hevc": ("mp4", "libx265", {"x265-params": f"{B_FRAMES}:open-gop=1:log-level=none:pools=none"}),
    "no frame count": ("matroska", "libx264", {"x264-params": B_FRAMES}),
    "no timestamps": ("h264", "libx264", {"x264-params": B_FRAMES}),
    "transport stream": ("mpegts", "mpeg2video", {"bf": "2", "g": "7"}),
    "avi": ("avi", "libx264", {"x264-params": B_FRAMES}),
    "mpeg4": ("avi", "mpeg4", {"bf": "2", "g": "7"}),
    "vp9": ("webm", "libvpx-vp9", {"g": "8", "deadline": "realtime"}),
    "vp8": ("webm", "libvpx", {"g": "8", "deadline": "realtime"}),
    "gif": ("gif", "gif", {}),
}


@cache
def encode_video(kind="b-frames", length=LENGTH, first_pts=0, rotation=0, faststart=False, directory=None, times=None):
    container_format, codec, options = KINDS[kind]
    target = str(directory / "video") if faststart else io.BytesIO()
    texture = np.random.default_rng(0).integers(0, 256, (12, 64, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(target, "w", container_format, {"movflags": "faststart"} if faststart else {}) as container:
        stream = container.add_stream(codec, 25, options)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 64, 48, "rgb8" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(length):
            frame = av.VideoFrame.from_ndarray(texture[:, 2 * index : 2 * index + 64].copy(), "rgb24")
            frame.pts = first_pts + (times[index] if times else index)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return (directory / "video").read_bytes() if faststart else target.getvalue()


def decode_all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def apply_transform(transform, data, seed=0):
    return transform.apply({"__key__": "clip", "video.mp4": data}, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_every_window_equals_a_plain_decode(kind):
    expected = decode_all_frames(encode_video(kind))
    clip = Clip(encode_video(kind), 2**30)
    assert len(clip) == len(expected) == LENGTH
    windows = [range(start, min(start + 3, LENGTH)) for start in range(LENGTH)]
    for indices in [*windows, range(LENGTH), range(1, LENGTH, 4), range(2, LENGTH, 13)]:
        np.testing.assert_array_equal(clip.read(indices), expected[indices], str(indices))


@pytest.mark.parametrize("kind", KINDS)
def test_fps_selects_the_frame_displayed_at_each_time(kind):
    frames = decode_all_frames(encode_video(kind))
    for fps, count in [(5, 6), (10, 12), (25, 30), (50, 60)]:
        sample = apply_transform(VideoDecoder("video", fps=fps), encode_video(kind))
        expected = [step * 25 // fps for step in range(count)]
        assert sample["decoded_indices"].tolist() == expected
        np.testing.assert_array_equal(sample["video"], frames[expected])


@pytest.mark.parametrize("kind", ["b-frames", "no frame count", "vp8"])
def test_fps_follows_a_variable_frame_rate(kind):
    data = encode_video(kind, length=10, times=(0, 1, 2, 3, 4, 5, 17, 19, 24, 25))
    sample = {"__key__": "a", "video.mp4": data, "mask": np.arange(10)}
    sample = VideoDecoder("video", fps=5, aligned_fields="mask").apply(sample, 0)
    expected = [0, 5, 5, 5, 7, 9]
    assert sample["decoded_indices"].tolist() == sample["mask"].tolist() == expected
    np.testing.assert_array_equal(sample["video"], decode_all_frames(data)[expected])


def test_frames_hidden_by_an_edit_list_are_not_counted():
    data = encode_video(first_pts=-3)
    expected = decode_all_frames(data)
    assert len(expected) == LENGTH - 3
    np.testing.assert_array_equal(apply_transform(VideoDecoder("video.mp4"), data)["video"], expected)


@pytest.mark.parametrize("declared", ["video.mp4", "video"])
def test_decoder_replaces_the_bytes(declared):
    transform = pickle.loads(pickle.dumps(VideoDecoder([declared], stride=4)))
    (sample,) = transform([{"__key__": "a", "video.mp4": encode_video(), "label": 1}])
    assert set(sample) == {"__key__", "video", "decoded_indices", "label"}
    assert (sample["__key__"], sample["video"].dtype) == ("a", torch.uint8)
    assert sample["decoded_indices"].tolist() == list(range(0, LENGTH, 4))
    np.testing.assert_array_equal(sample["video"], decode_all_frames(encode_video())[::4])
    assert transform.is_deterministic and {"video", "decoded_indices"} <= set(transform.outputs)


def test_resizing_and_keeping_the_extension():
    transform = VideoDecoder("video.mp4", split_extension=False, video_reader_kwargs={"width": 32, "height": 24})
    frames = map(Image.fromarray, decode_all_frames(encode_video()))
    expected = np.array([frame.resize((32, 24), Image.Resampling.BICUBIC) for frame in frames], float)
    brightness_error = (apply_transform(transform, encode_video())["video.mp4"].numpy() - expected) @ [
        0.299,
        0.587,
        0.114,
    ]
    assert np.abs(brightness_error).mean() < 5
    transform = VideoDecoder("video.mp4", video_reader_kwargs={"width": 32, "height": -1, "num_threads": 1})
    assert apply_transform(transform, encode_video())["video"].shape == (LENGTH, 48, 32, 3)


def test_a_phone_video_is_upright():
    video = apply_transform(VideoDecoder("video.mp4"), encode_video(rotation=-90))["video"]
    np.testing.assert_array_equal(video, np.rot90(decode_all_frames(encode_video(rotation=-90)), -1, axes=(1, 2)))


@pytest.mark.parametrize(
    ("transform", "starts"),
    [
        (DecodeRandomWindow(3, fields=["video.mp4"], stride=3), {start: start for start in range(6)}),
        (DecodeRandomStridedWindow(2, fields=["video.mp4"], stride=2), {0: 0, 1: 4, 2: 8}),
    ],
)
def test_random_windows_reach_every_start_also_in_threads(transform, starts):
    data = encode_video(length=12)
    expected = decode_all_frames(data)
    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(lambda seed: apply_transform(transform, data, seed), range(40)))
    assert {sample["__key__"] for sample in samples} == {f"clip_{number}" for number in starts}
    for sample in samples:
        start = starts[int(sample["__key__"].removeprefix("clip_"))]
        indices = [start + step * transform.stride for step in range(transform.n_consecutive_frames)]
        assert sample["decoded_indices"].tolist() == indices
        np.testing.assert_array_equal(sample["video"], expected[indices])
    assert apply_transform(transform, data, 7)["__key__"] == samples[7]["__key__"]
    assert transform.random and not transform.is_deterministic and "__key__" in transform.outputs


def test_several_videos_share_one_window():
    transform = DecodeRandomWindow(4, ["a.mp4", "b.mp4"])
    sample = transform.apply({"__key__": "0", "a.mp4": encode_video(), "b.mp4": encode_video()}, 3)
    assert torch.equal(sample["a"], sample["b"])
    with pytest.raises(SampleError, match=r"'a\.mp4' has 30, 'b\.mp4' has 12"):
        transform.apply({"__key__": "0", "a.mp4": encode_video(), "b.mp4": encode_video(length=12)}, 3)


def test_videos_that_differ_only_in_extension_do_not_overwrite_each_other():
    sample = {"__key__": "a", "video.mp4": encode_video(), "video.mov": encode_video()}
    with pytest.raises(ConfigError, match="split_extension: false"):
        VideoDecoder(["video.mp4", "video.mov"]).apply(sample, 0)


def test_bad_samples_name_the_field(monkeypatch, tmp_path):
    with pytest.raises(SampleError, match=r"'video\.mp4' is too short: it has 30 frames, and 31"):
        apply_transform(DecodeRandomWindow(31, "video.mp4"), encode_video())
    with pytest.raises(SampleError, match=r"'film' is missing; the sample has: __key__, video\.mp4"):
        apply_transform(VideoDecoder("film"), encode_video())
    whole = [encode_video(), encode_video(faststart=True, directory=tmp_path), encode_video("no frame count")]
    for data in [b"", b"not a video" * 20, *(data[: len(data) * 2 // 3] for data in whole)]:
        with pytest.raises(SampleError, match=r"'video\.mp4' cannot be decoded"):
            apply_transform(VideoDecoder("video.mp4"), data)
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "100K")
    with pytest.raises(SampleError, match="OCLDATA_MEMBER_LIMIT"):
        apply_transform(VideoDecoder("video.mp4"), encode_video())
    assert len(apply_transform(DecodeRandomWindow(6, "video.mp4"), encode_video())["video"]) == 6
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "1K")
    with pytest.raises(SampleError, match=r"64 x 48 pixels.*OCLDATA_MEMBER_LIMIT"):
        apply_transform(VideoDecoder("video.mp4", video_reader_kwargs={"width": 2, "height": 2}), encode_video())


def test_tags_need_not_be_utf8():
    tagged = encode_video().replace(b"VideoHandler", b"Vid\xe9oHandler").replace(b"Lavf", b"L\xe0vf")
    assert tagged != encode_video()
    decode = VideoDecoder("video.mp4")
    np.testing.assert_array_equal(
        apply_transform(decode, tagged)["video"], apply_transform(decode, encode_video())["video"]
    )


def test_a_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(encode_video())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SampleError, match="cannot be decoded"):
        apply_transform(VideoDecoder("video.mp4"), b"ffconcat version 1.0\nfile other.mp4\n")


def test_resizing_without_the_aligned_fields_is_refused():
    with pytest.raises(ConfigError, match=r"without its aligned_fields.*Resize"):
        VideoDecoder("video", video_reader_kwargs={"width": 32}, aligned_fields="boxes")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ctx": "cpu"}, "ctx.*Delete it"), ({"widht": 3}, "'width'"), ({"width": 0}, "at least 1")],
)
def test_wrong_reader_options(options, message):
    with pytest.raises(ConfigError, match=message):
        VideoDecoder("video.mp4", video_reader_kwargs=options)


def test_real_video(shared_data):
    data = (shared_data / "video" / "contphy_ball_2.mp4").read_bytes()
    sample = apply_transform(DecodeRandomWindow(3, "video.mp4"), data, seed=1)
    expected = sample["decoded_indices"].tolist()
    with av.open(io.BytesIO(data)) as container:
        for index, frame in zip(range(expected[-1] + 1), container.decode(video=0), strict=False):
            if index in expected:
                np.testing.assert_array_equal(sample["video"][index - expected[0]], frame.to_ndarray(format="rgb24"))
