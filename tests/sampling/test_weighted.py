import gzip
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from ocldata import ArrowDataModule, MixedDataModule, TorchDataModule, WebdatasetDataModule
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import Filter, Map, RandomCrop, SplitConsecutive
from tests.support.batches import assert_same, create_image, get_keys
from tests.support.tables import write_table
from tests.support.tars import write_shards


def create_table_loader(path, values, sampling="weighted", **options):
    write_table(path, {"value": values, "row": np.arange(len(values))})
    options = {"batch_size": 100, "num_workers": 0, "fields": "row", "sampling_field": "value"} | options
    return ArrowDataModule(path, sampling=sampling, **options).train_dataloader()


def add_noise(sample):
    return sample | {"noise": np.random.rand()}


def test_draws_follow_the_weights_and_the_field_is_not_delivered(tmp_path):
    weights = np.tile([0, 1, 2.5, 10], 1000)
    loader = create_table_loader(tmp_path / "a.arrow", weights)
    batches, next_batches = list(loader), list(loader)
    assert len(batches) == len(loader) == 40
    assert batches[0].keys() == {"__key__", "row", "batch_size"}
    assert get_keys(batches) != get_keys(next_batches)
    rows = np.array(get_keys(batches + next_batches), int)
    counts = np.bincount(rows % 4)
    assert counts[0] == 0
    assert chisquare(counts[1:], weights[1:4] / 13.5 * 8000).pvalue > 0.01
    assert chisquare(np.bincount(rows // 400)).pvalue > 0.01


@pytest.mark.parametrize("classes", [["cat", "dog", "007"], [-1, 2**60, 2**60 + 1], [0.0, 1.0, 5.0]])
def test_balanced_draws_equally_from_each_class(tmp_path, classes):
    labels = np.repeat(classes, [2700, 290, 10])
    rows = np.array(get_keys(create_table_loader(tmp_path / "a.arrow", labels.tolist(), "balanced")), int)
    counts = Counter(labels[rows].tolist())
    assert chisquare([counts[label] for label in classes]).pvalue > 0.01


@pytest.mark.parametrize(
    ("sampling", "values", "message"),
    [
        ("weighted", [1, -1.0], "row 1.*'value' is -1.0; expected a finite number of at least 0"),
        ("weighted", [1, np.nan], "row 1.* is nan"),
        ("weighted", [np.inf, 1], "row 0.* is inf"),
        ("weighted", [0, 0], "no sample has a weight above 0"),
        ("weighted", ["1", "2"], "holds str"),
        ("weighted", [1, None], "row 1.*null"),
        ("balanced", ["a", None], "row 1.*null"),
        ("balanced", [0.5, 1], "holds 0.5"),
        ("balanced", [[1, 2], [3, 4]], "one integer or text"),
    ],
)
def test_invalid_values_name_their_row(tmp_path, sampling, values, message):
    with pytest.raises(DataError, match=message):
        create_table_loader(tmp_path / "a.arrow", values, sampling, batch_size=1)


@pytest.mark.parametrize(("field", "message"), [(None, "needs one name"), ("valeu", "neither stored.*value")])
def test_an_invalid_sampling_field_is_refused(tmp_path, field, message):
    with pytest.raises(ConfigError, match=message):
        create_table_loader(tmp_path / "a.arrow", [1, 2], sampling_field=field)


def test_weights_apply_to_the_samples_that_a_filter_keeps(tmp_path):
    transforms = {"a": Filter(lambda row: row % 2, "row")}
    loader = create_table_loader(tmp_path / "a.arrow", [1] * 4 + [0] * 36, batch_size=20, train_transforms=transforms)
    assert set(get_keys(loader)) == {"1", "3"}


@pytest.mark.parametrize("kind", ["dataset", "join"])
def test_classes_come_from_items_and_from_joins(tmp_path, kind):
    labels = ["rare"] + ["common"] * 59
    options = {
        "sampling": "balanced",
        "sampling_field": "label",
        "fields": "number",
        "batch_size": 60,
        "num_workers": 0,
    }
    if kind == "dataset":
        datamodule = TorchDataModule(list(enumerate(labels)), field_names=["number", "label"], **options)
    else:
        path = write_table(tmp_path / "labels.arrow", {"__key__": list(map(str, range(60))), "label": labels})
        datamodule = WebdatasetDataModule(write_shards(tmp_path / "shards", [60]), joins=[{"path": path}], **options)
    (batch,) = datamodule.train_dataloader()
    assert "label" not in batch
    assert 20 < (batch["number"] == 0).sum() < 40


def test_repeats_get_independent_augmentations_in_every_executor(tmp_path):
    def make_members(number):
        return {
            "image.npy": b"?" if number == 1 else create_image(number),
            "weight.json": "?" if number == 9 else int(number < 3),
        }

    shards, epochs = write_shards(tmp_path, [24], make_members), []
    options = {"train_transforms": {"a": RandomCrop(4), "b": Map(add_noise)}, "on_error": "skip", "batch_size": 12}
    for executor, cache in [("inline", "off"), ("threads", "auto"), ("processes", "auto")]:
        datamodule = WebdatasetDataModule(
            shards, sampling="weighted", sampling_field="weight", executor=executor, cache=cache, **options
        )
        epochs.append(list(loader := datamodule.train_dataloader()))
        datamodule.close()
        assert_same(epochs[-1], epochs[0])
    assert set(get_keys(epochs[0])) == {"0", "2"}
    assert len(get_keys(epochs[0])) == 24 - loader.skipped
    for field in ("image", "noise"):
        values = torch.cat([batch[field] for batch in epochs[0]])
        assert len(values.unique(dim=0)) == len(values)


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_parts_of_a_row_have_its_weight(tmp_path, cache):
    shards = write_shards(tmp_path, [20], lambda n: {"clip.npy": np.arange(4) + 4 * n, "weight.json": int(n == 7)})
    transforms = {"a": SplitConsecutive(n_consecutive=2, fields=["clip"]), "b": Map(add_noise)}
    options = {"train_transforms": transforms, "cache": cache, "num_workers": 0, "batch_size": 40}
    (batch,) = WebdatasetDataModule(shards, sampling="weighted", sampling_field="weight", **options).train_dataloader()
    assert batch["clip"].unique(dim=0).tolist() == [[28, 29], [30, 31]]
    assert len(batch["noise"].unique()) == 40


def test_compressed_shards_give_the_same_draws_in_windows(tmp_path):
    write_shards(tmp_path / "plain", [10] * 20, lambda number: {"weight.json": number % 3})
    for path in (tmp_path / "plain").glob("*.tar"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    options = {"sampling": "weighted", "sampling_field": "weight", "num_workers": 0, "batch_size": 20}
    plain, windowed = (
        list(WebdatasetDataModule(str(tmp_path / pattern), **options).train_dataloader())
        for pattern in ("plain", "*.gz")
    )
    assert Counter(get_keys(windowed)) == Counter(get_keys(plain))
    assert max(len({int(key) // 10 for key in batch["__key__"]}) for batch in windowed) <= 9


def test_changed_weights_refuse_a_resume_within_an_epoch_only(tmp_path):
    shards = write_shards(tmp_path, [8], lambda number: {"old.json": number, "new.json": 8 - number})
    old, new = (
        WebdatasetDataModule(
            shards, batch_size=2, num_workers=0, sampling="weighted", sampling_field=field
        ).train_dataloader()
        for field in ("old", "new")
    )
    next(iterator := iter(old))
    with pytest.raises(DataError, match="the sampling weights changed"):
        new.load_state_dict(old.state_dict())
    list(iterator)
    new.load_state_dict(old.state_dict())
    assert new.state_dict()["epoch"] == 1


def test_a_mixture_balances_its_datasets_and_not_itself(tmp_path):
    path = write_table(tmp_path / "a.arrow", {"label": [0] * 990 + [1] * 10})
    balanced = ArrowDataModule(path, sampling="balanced", sampling_field="label")
    loader = MixedDataModule({"a": balanced}, batch_size=100, num_workers=0).train_dataloader()
    assert chisquare(torch.cat([batch["label"] for batch in loader]).bincount()).pvalue > 0.01
    next(iter(loader))
    with pytest.raises(DataError, match="in dataset 'a', the sampling weights changed"):
        MixedDataModule({"a": ArrowDataModule(path)}).train_dataloader().load_state_dict(loader.state_dict())
    with pytest.raises(ConfigError, match="repeats samples"):
        MixedDataModule({"a": balanced}, sampling="poisson").train_dataloader()
    with pytest.raises(ConfigError, match="on its datasets"):
        MixedDataModule({"a": balanced}, sampling="balanced", sampling_field="label").train_dataloader()
