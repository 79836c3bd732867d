import gzip
from functools import partial

import fsspec
import numpy as np
import pytest

from ocldata.errors import DataError, MissingDataError
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    create_zip,
    encode_image,
    generate_noise,
    list_visible_names,
    read_split,
    write_files,
)
from tests.support.records import encode_tfrecords
from tests.support.tars import write_tar

CLIPS = {f"{number:02d}.mp4": generate_noise(number, 200_000).tobytes() for number in range(30)}


def read_stored_clips(prefix):
    samples = read_split(prefix / "folder/train") | read_split(prefix / "folder/val")
    return {f"{key}.mp4": sample["video.mp4"] for key, sample in samples.items()}


def test_archive_members_are_not_extracted(tmp_path):
    source = write_tar(tmp_path / "a/b/in.tar", [("../../up/1.mp4", b"one"), ("/up/2.mp4", b"two")])
    prepare_dataset("folder", tmp_path / "a/b/out", source=source)
    assert read_split(tmp_path / "a/b/out/folder/val") == {"2": {"video.mp4": b"two"}}
    assert not list(tmp_path.rglob("*.mp4"))

    source.write_bytes(source.read_bytes()[:1024])
    with pytest.raises(DataError, match="truncated"):
        prepare_dataset("folder", tmp_path / "cut", source=source)


def test_download_resumes_after_disconnects_and_across_runs(server, tmp_path, cache_dir):
    write_files(server.directory, {"my clips.zip": create_zip(CLIPS)})
    prepare = partial(prepare_dataset, "folder", tmp_path / "out", source=f"{server.url}/my clips.zip?token=secret")
    server.bytes_per_response, server.available_bytes = 500_000, 2_000_000
    with pytest.raises(DataError, match=r"503.*\nThe next run resumes") as failure:
        prepare()
    assert "secret" not in str(failure.value)
    assert server.starts == [0, 500_000, 1_000_000, 1_500_000] and list_visible_names(tmp_path / "out") == []

    server.bytes_per_response, server.available_bytes, server.starts = 2**30, 2**30, []
    prepare()
    assert server.starts == [0, 2_000_000]
    assert read_stored_clips(tmp_path / "out") == CLIPS
    assert list((cache_dir / "sources").iterdir()) == []


def test_changed_remote_file_is_downloaded_again(server, tmp_path):
    write_files(server.directory, {"clips.zip": create_zip(CLIPS)})
    prepare = partial(prepare_dataset, "folder", tmp_path / "out", source=f"{server.url}/clips.zip")
    server.available_bytes = 300_000
    with pytest.raises(DataError):
        prepare()
    changed = {name: data[::-1] for name, data in CLIPS.items()}
    write_files(server.directory, {"clips.zip": create_zip(changed)})
    server.available_bytes = 2**30
    prepare()
    assert read_stored_clips(tmp_path / "out") == changed


@pytest.mark.parametrize("ranges", [True, False])
def test_limit_reads_remote_zip_without_download(server, tmp_path, ranges):
    write_files(server.directory, {"clips.zip": create_zip(CLIPS)})
    server.ranges = ranges
    prepare_dataset("folder", tmp_path, source=f"{server.url}/clips.zip", limit=3)
    assert read_stored_clips(tmp_path) == {name: CLIPS[name] for name in ("00.mp4", "01.mp4", "15.mp4")}
    assert any(server.starts) == ranges


def test_limit_streams_only_leading_records(server, tmp_path):
    records = [
        {"image": generate_noise(seed, 64, 64, 3), "mask": generate_noise(seed, 7, 64, 64, 1)} for seed in range(40)
    ]
    data = gzip.compress(encode_tfrecords(records), 1)
    write_files(server.directory, {"objects_room_train.tfrecords": data})
    server.available_bytes, server.lists = len(data) * 2 // 3, False
    manifest = prepare_dataset("objects_room", tmp_path, source=server.url, limit=12)
    assert sum(manifest.counts.values()) == 12
    key, sample = read_split(tmp_path / "objects_room/val").popitem()
    np.testing.assert_array_equal(sample["mask"], records[int(key)]["mask"])


def test_unescaped_links_are_followed_and_missing_directory_raises(server, tmp_path):
    page = '<a href="./">.</a><a href="?C=N">sort</a><a href="é t/">x</a><a href="R&amp;D/">x</a>'
    files = {
        "index.html": page.encode(),
        "é t/a b.png": encode_image(generate_noise(0)),
        "R&D/c.png": encode_image(generate_noise(1)),
    }
    write_files(server.directory / "photos", files)
    manifest = prepare_dataset("folder", tmp_path / "out", source=f"{server.url}/photos")
    assert (manifest.classes, sum(manifest.counts.values())) == (["R&D", "é t"], 2)
    (server.directory / "photos/R&D").rename(tmp_path / "gone")
    with pytest.raises(MissingDataError, match="photos/R&D/"):
        prepare_dataset("folder", tmp_path / "other", source=f"{server.url}/photos")


def test_http_directory_is_a_source(server, tmp_path):
    write_files(server.directory, {"set/cat/é 1.mp4": b"one", "set/dog/2.mp4": b"two"})
    assert prepare_dataset("folder", tmp_path, source=f"{server.url}/set").classes == ["cat", "dog"]
    assert read_split(tmp_path / "folder/train") == {"cat/é 1": {"video.mp4": b"one", "label": 0}}


@pytest.mark.parametrize(("name", "limit"), [("loose", None), ("clips.zip", None), ("clips.zip", 100)])
def test_object_store_is_a_source(tmp_path, name, limit):
    clips = {"0.mp4": b"zero", "1.mp4": b"one"}
    stored = {"clips.zip": create_zip(clips)} | {f"loose/{name}": data for name, data in clips.items()}
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": data for name, data in stored.items()})
    prepare_dataset("folder", tmp_path, source=f"memory://{tmp_path.name}/{name}", limit=limit)
    assert read_stored_clips(tmp_path) == clips
