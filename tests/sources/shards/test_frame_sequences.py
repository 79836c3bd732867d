import copy
import pickle

import numpy as np
import pytest

from ocldata.errors import ConfigError, SampleError
from ocldata.sources.shards import ShardSource, publish_index
from ocldata.sources.shards.index import Index
from ocldata.sources.shards.members import MemberReader
from tests.support.clips import create_clip_members, create_ids
from tests.support.tars import write_shards, write_tar


def read_sample(source, row, *fields):
    return next(source.read(np.array([row]), fields))


def test_one_of_thousands_of_frames_is_one_read(tmp_path, monkeypatch):
    numbers = range(3000, 0, -1)
    shard = write_tar(tmp_path / "0.tar", [*((f"a.label.{n}.cls", n) for n in numbers), ("b.other.cls", 0)])
    (index_path,) = publish_index(shard)
    Index.decode((tmp_path / index_path).read_bytes()).validate()
    source, spans, read_members = ShardSource(str(shard)), [], MemberReader.read
    monkeypatch.setattr(MemberReader, "read", lambda *args: spans.extend(args[1]) or read_members(*args))
    sequence = read_sample(source, 0, "label")["label"]
    assert (list(sequence.decode_frames([998])), len(spans)) == ([999], 1)
    assert list(sequence) == sequence.numbers.tolist() == sorted(numbers)
    assert read_sample(source, 1, "label", "other") == {"__key__": "b", "other": 0}
    assert read_sample(source, 0, "label.10") == {"__key__": "a", "label.10": 10}
    assert source.estimate_row_bytes(["label"]) == sum(len(str(number)) for number in numbers) // 2


def test_a_pickled_sequence_needs_no_shard(tmp_path):
    source = ShardSource(
        write_shards(tmp_path, [1], lambda n: create_clip_members(n, [0, 1])), decode={"mask": "labels"}
    )
    data = pickle.dumps(copy.deepcopy(read_sample(source, 0, "mask")["mask"]))
    source.close()
    (tmp_path / "shard-000000.tar").unlink()
    np.testing.assert_array_equal(list(pickle.loads(data)), [create_ids(0, 0), create_ids(0, 1)])


def test_extensions_and_stored_names_are_not_sequences(tmp_path):
    members = {"video.264": b"", "label.cls": 0, "label.1.cls": 1, "name.².cls": 2, "view.1.cls": 3}
    assert ShardSource(write_shards(tmp_path, [1], lambda _: members)).sequence_fields == ("view",)


def test_frames_are_checked_like_other_members(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [1], lambda n: create_clip_members(n, [0]))
    with pytest.raises(ConfigError, match=r"decode\.video: 'gpu'"):
        ShardSource(shards, decode={"video": "gpu"})
    monkeypatch.setenv("OCLDATA_MEMBER_LIMIT", "100")
    with pytest.raises(SampleError, match=r"'video\.0' cannot be read.*OCLDATA_MEMBER_LIMIT"):
        list(read_sample(ShardSource(shards), 0, "video")["video"])
