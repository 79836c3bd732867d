import gzip
import sys

import numpy as np
import pytest
from torchvision.transforms import v2

from ocldata import ArrowDataModule, TorchDataModule, WebdatasetDataModule
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import Filter, Map, MixUpOrCutMix, PackSequences, SimpleTransform, SplitConsecutive
from tests.support.batches import assert_same, get_keys
from tests.support.tables import write_table
from tests.support.tars import write_shards

TEXTS = [str(3**number) for number in range(30)]


def tokenize(sample):
    return sample | {"tokens": list(sample["text"].encode())}


def create_datamodule(path, *transforms, datamodule_type=ArrowDataModule, **options):
    chain = dict(zip("abcdef", transforms, strict=False))
    options = {"num_workers": 0, "batch_size": 2, "train_transforms": chain, "eval_transforms": chain} | options
    return datamodule_type(path, path, **options)


def unpack_rows(batches, field="tokens"):
    """Return each sample's values by key, and check the ids and the padding."""
    samples = {}
    for batch in batches:
        for key, values, segment_ids, position_ids in zip(
            *map(batch.get, ("__key__", field, "segment_ids", "position_ids")), strict=True
        ):
            assert not values[segment_ids == 0].any() and not position_ids[segment_ids == 0].any()
            assert segment_ids.max() == key.count("+") + 1
            for number, name in enumerate(key.split("+"), 1):
                assert name not in samples
                samples[name] = values[segment_ids == number].tolist()
                assert position_ids[segment_ids == number].tolist() == list(range(len(samples[name])))
    return samples


@pytest.fixture
def text_path(tmp_path):
    return write_table(tmp_path / "a.arrow", {"text": TEXTS})


def test_rows_of_log_normal_lengths_are_full_and_hold_each_sample_once(tmp_path):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(1, 999, min(int(length), 256), np.int16) for length in rng.lognormal(3, 1, 1500)]
    path = write_table(
        tmp_path / "a.arrow", {"tokens": tokens, "labels": [-one for one in tokens], "other": range(1500)}
    )
    batches = list(
        loader := create_datamodule(path, PackSequences(["tokens", "labels"], 256), batch_size=16).val_dataloader()
    )
    assert len(batches) == len(loader)
    assert batches[0].keys() == {"__key__", "tokens", "labels", "segment_ids", "position_ids", "batch_size"}
    assert unpack_rows(batches) == {str(row): one.tolist() for row, one in enumerate(tokens) if len(one)}
    assert all((batch["labels"] == -batch["tokens"]).all() for batch in batches)
    assert sum(map(len, tokens)) > 0.98 * 256 * len(get_keys(batches))


@pytest.mark.parametrize(
    ("pure", "executor", "cache"), [(True, "auto", "auto"), (True, "processes", "off"), (False, "threads", "auto")]
)
def test_transforms_before_and_after_it(text_path, pure, executor, cache):
    transforms = [
        Filter(lambda text: text != "9", "text"),
        Map(tokenize, "text", pure=pure),
        PackSequences("tokens", 20),
    ]
    datamodule = create_datamodule(
        text_path, *transforms, SimpleTransform({"tokens": np.negative}), executor=executor, cache=cache
    )
    expected = {str(row): [-code for code in text.encode()] for row, text in enumerate(TEXTS) if text != "9"}
    assert unpack_rows(datamodule.val_dataloader()) == expected
    datamodule.close()


def test_a_filter_on_rows_and_an_edited_length_keep_the_length_exact(text_path):
    transforms = [Map(tokenize, "text", pure=True), PackSequences("tokens", 20), Filter(np.all, "segment_ids")]
    loader = create_datamodule(text_path, *transforms, batch_size=1).val_dataloader()
    for transforms[1].length in (20, 31):
        assert [int(batch["segment_ids"].count_nonzero()) for batch in loader] == [transforms[1].length] * len(loader)


def test_a_cached_epoch_runs_no_python_per_sample(tmp_path):
    def count_calls(sample_count):
        path = write_table(tmp_path / f"{sample_count}.arrow", {"text": ["ab"] * sample_count})
        transforms = Map(tokenize, "text", pure=True), PackSequences("tokens", sample_count)
        loader, events = create_datamodule(path, *transforms).train_dataloader(), []
        sys.setprofile(lambda *event: events.append(None))
        try:
            (batch,) = loader
        finally:
            sys.setprofile(None)
        assert batch["segment_ids"].max() == sample_count // 2
        return len(events)

    assert abs(count_calls(4000) - count_calls(100)) < 2000


def test_split_arrays_in_compressed_shards_are_packed_within_a_shard(tmp_path):
    write_shards(tmp_path / "plain", [5, 6, 4], lambda n: {"frames.npy": np.full((2 + n % 3 * 2, 3), n + 1.0)})
    for path in (tmp_path / "plain").glob("*.tar"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    transforms = SplitConsecutive(n_consecutive=2, fields=["frames"]), PackSequences("frames", 7)
    datamodule = create_datamodule(
        str(tmp_path / "*.gz"), *transforms, datamodule_type=WebdatasetDataModule, batch_size=1
    )
    batches = list(datamodule.train_dataloader())
    assert sorted(unpack_rows(batches, "frames").values()) == [
        [[n + 1.0] * 3] * 2 for n in range(15) for _ in range(1 + n % 3)
    ]
    for batch in batches:
        assert len(set(np.digitize(batch["frames"][batch["segment_ids"] > 0], [6, 12]).ravel())) == 1


def test_items_of_a_map_style_dataset_are_packed_and_found_by_key():
    items = [{"tokens": [number] * number} for number in range(1, 9)]
    datamodule = create_datamodule(items, PackSequences("tokens", 9), datamodule_type=TorchDataModule)
    batches = list(datamodule.val_dataloader())
    assert unpack_rows(batches) == {str(row): item["tokens"] for row, item in enumerate(items)}
    assert datamodule.get_sample("val", get_keys(batches)[1])["tokens"].tolist() == batches[0]["tokens"][1].tolist()


def test_a_longer_sample_is_named_or_skipped(text_path):
    transforms = Map(tokenize, "text", pure=True), PackSequences("tokens", 13)
    with pytest.raises(DataError, match=r"row 28.*sample '28' has length 14 in 'tokens'.*length=13"):
        create_datamodule(text_path, *transforms).train_dataloader()
    loader = create_datamodule(text_path, *transforms, on_error="skip").val_dataloader()
    assert (len(unpack_rows(loader)), loader.skipped) == (28, 2)


def test_invalid_fields_and_random_inputs_are_refused(text_path):
    with pytest.raises(DataError, match="'text' holds str"):
        create_datamodule(text_path, PackSequences("text", 20)).train_dataloader()
    with pytest.raises(DataError, match="'b' has length 1, but 'a' has 2"):
        list(PackSequences(["a", "b"], 4)([{"a": [1, 2], "b": [1]}]))
    with pytest.raises(ConfigError, match="'a' before it is random"):
        create_datamodule(
            text_path, Map(lambda sample: {"tokens": np.random.rand(3)}, "text"), PackSequences("tokens", 20)
        ).train_dataloader()


def test_a_stream_is_packed_in_its_order():
    rows = list(PackSequences("a", 4)([{"a": [1, 2]}, {"a": []}, {"a": [3]}, {"a": [4, 5]}]))
    assert_same([row["a"] for row in rows], [np.array([1, 2, 3, 0]), np.array([4, 5, 0, 0])])
    assert rows[0]["segment_ids"].tolist() == [1, 1, 2, 0]


@pytest.mark.parametrize(
    ("transform", "sampling", "message"),
    [
        (PackSequences("tokens", 20), "poisson", "PackSequences combines several samples"),
        (Map(v2.MixUp(num_classes=2), batch_transform=True), "poisson", "MixUp combines several samples"),
        (MixUpOrCutMix(num_classes=2), "poisson", "MixUpOrCutMix combines several samples"),
        (PackSequences("tokens", 20), "bucketed", "cannot be combined with PackSequences"),
    ],
)
def test_samplings_that_need_single_samples_are_refused(text_path, transform, sampling, message):
    options = {"sampling": sampling, "sampling_field": "text"}
    with pytest.raises(ConfigError, match=message):
        create_datamodule(text_path, Map(tokenize, "text", pure=True), transform, **options).train_dataloader()
