"""A loader reads only the numbered frames that a video transform selects."""

from contextlib import closing

import numpy as np
import pytest

from ocldata import WebdatasetDataModule
from ocldata.loading import build_loader
from ocldata.sources.shards import ShardSource, publish_index
from ocldata.sources.shards.members import MemberReader
from ocldata.transforms import DecodeRandomWindow, Transform, VideoDecoder
from tests.support.clips import create_clip_members, create_frame, create_ids
from tests.support.servers import serve
from tests.support.tars import write_shards

LABELS = {"mask": "labels"}


class PassThrough(Transform):
    def __call__(self, samples):
        yield from samples


def write_clips(directory, prefixes=("video", "mask")):
    def create_members(clip):
        members = create_clip_members(clip, range(20))
        return {suffix: value for suffix, value in members.items() if suffix.startswith(prefixes)}

    return write_shards(directory, [2, 2], create_members)


def create_loader(shards, transforms=None, **options):
    transforms = {"b": DecodeRandomWindow(2, "video", aligned_fields="mask"), **(transforms or {})}
    return closing(
        build_loader(ShardSource(shards, decode=LABELS), train_transforms=transforms, batch_size=4, **options)
    )


def check_epoch(loader):
    (batch,) = loader
    for key, video, mask in zip(batch["__key__"], batch["video"], batch["mask"], strict=True):
        clip, start = map(int, key.split("_"))
        np.testing.assert_array_equal(video, [create_frame(clip, start), create_frame(clip, start + 1)])
        np.testing.assert_array_equal(mask, [create_ids(clip, start), create_ids(clip, start + 1)])
    return batch


@pytest.fixture
def read_members(monkeypatch):
    members, original = [], MemberReader.read
    monkeypatch.setattr(MemberReader, "read", lambda *args: members.extend(args[1]) or original(*args))
    return members


def test_an_epoch_reads_its_windows_and_caches_nothing(tmp_path, read_members):
    with create_loader(write_clips(tmp_path), num_workers=0) as loader:
        check_epoch(loader)
        read_members.clear()
        check_epoch(loader)
        assert len(read_members) == 4 * 2 * 2
        assert "Nothing is cached: only the selected frames" in str(loader.plan)


def test_a_deterministic_decoder_is_cached(tmp_path, read_members):
    with create_loader(write_clips(tmp_path), {"b": VideoDecoder("video", stride=10)}, num_workers=0) as loader:
        list(loader)
        read_members.clear()
        assert ([batch["video"].shape for batch in loader], read_members) == ([(4, 2, 12, 16, 3)], [])


def test_a_frame_that_is_named_directly_stays_a_field(tmp_path):
    with create_loader(write_clips(tmp_path), fields=["video.7"], num_workers=0) as loader:
        batch = check_epoch(loader)
    np.testing.assert_array_equal(batch["video.7"], [create_frame(int(key[0]), 7) for key in batch["__key__"]])


def test_frames_reach_a_streaming_stage_from_worker_processes(tmp_path):
    with create_loader(write_clips(tmp_path), {"a": PassThrough()}, num_workers=1, executor="processes") as loader:
        check_epoch(loader)


def test_masks_from_joined_shards(tmp_path):
    transforms = {"a": DecodeRandomWindow(2, "video", aligned_fields="mask")}
    options = {
        "joins": [{"path": write_clips(tmp_path / "masks", "mask")}],
        "decode": LABELS,
        "train_transforms": transforms,
    }
    with closing(
        WebdatasetDataModule(write_clips(tmp_path / "frames", "video"), batch_size=4, **options)
    ) as datamodule:
        loader = datamodule.train_dataloader()
        check_epoch(loader)
        assert set(loader.plan.fields) == {"video", "mask"}


def test_remote_shards_with_published_indexes(tmp_path):
    publish_index(write_clips(tmp_path))
    with serve(tmp_path) as server, create_loader(f"{server.url}/shard-{{000000..000001}}.tar") as loader:
        check_epoch(loader)
        check_epoch(loader)
        assert list(server.count_downloads().values()) == [1, 1]
