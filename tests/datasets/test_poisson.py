"""`sampling: poisson`. Where the draws are secret, the bounds are so wide that chance never crosses them."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
import pytorch_lightning as pl
import torch

from ocldata import load_datamodule
from ocldata.datasets import ArrowDataModule, DummyDataModule, Pad, WebdatasetDataModule
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import SampleSlices, Transform
from tests.support.tables import write_table
from tests.support.tars import write_shards, write_tar

COUNT = 60


@pytest.fixture
def table(tmp_path):
    columns = {
        "row": np.arange(COUNT, dtype=np.int16),
        "pair": pa.FixedSizeListArray.from_arrays(np.zeros(2 * COUNT, np.float16), 2),
        "tokens": [[1] * (row % 3) for row in range(COUNT)],
        "metadata": [{"name": str(row)} for row in range(COUNT)],
    }
    return write_table(tmp_path / "table", columns)


def create_poisson_loader(table, batch_size, **options):
    options = {"fields": "row", "num_workers": 0} | options
    return ArrowDataModule(table, batch_size=batch_size, sampling="poisson", **options).train_dataloader()


def collect_draws(loader, epochs=1):
    return [batch["row"].tolist() for _ in range(epochs) for batch in loader]


def collect_draws_by_rank(monkeypatch, table, batch_size, epochs, **options):
    monkeypatch.setenv("WORLD_SIZE", "2")
    draws = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        loader = create_poisson_loader(table, batch_size, **options)
        assert loader.sample_rate == 2 * batch_size / COUNT and len(loader) == COUNT // (2 * batch_size)
        draws.append(collect_draws(loader, epochs))
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.delenv("RANK")
    return draws


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_each_sample_is_one_bernoulli_trial_across_ranks(monkeypatch, table, batch_size, seed):
    first, second = collect_draws_by_rank(monkeypatch, table, batch_size, 100 * batch_size, seed=seed)
    inclusion_counts = np.zeros((len(first), COUNT))
    for step, (first_rows, second_rows) in enumerate(zip(first, second, strict=True)):
        np.add.at(inclusion_counts[step], first_rows + second_rows, 1)
    steps, rate = len(inclusion_counts), 2 * batch_size / COUNT
    assert inclusion_counts.max() == 1
    assert np.abs(inclusion_counts.mean(axis=0) - rate).max() < 7 * np.sqrt(rate * (1 - rate) / steps)
    assert inclusion_counts.sum(axis=1).var() == pytest.approx(COUNT * rate * (1 - rate), rel=0.2)
    correlations = np.corrcoef(inclusion_counts.T)[np.triu_indices(COUNT, 1)]
    assert np.abs(correlations).max() < 10 / np.sqrt(steps)
    if seed is None:
        assert not set(itertools.chain(*first)) & set(itertools.chain(*second))
        assert abs(np.corrcoef(list(map(len, first)), list(map(len, second)))[0, 1]) < 7 / np.sqrt(steps)


def test_seeded_global_batches_depend_on_neither_ranks_nor_workers(monkeypatch, table):
    first, second = collect_draws_by_rank(monkeypatch, table, 3, 2, seed=1)
    single_rank = collect_draws(create_poisson_loader(table, 6, seed=1, num_workers=2), 2)
    assert [first_rows + second_rows for first_rows, second_rows in zip(first, second, strict=True)] == single_rank
    assert single_rank[:10] != single_rank[10:] and single_rank != collect_draws(
        create_poisson_loader(table, 6, seed=2), 2
    )


def test_only_the_datasets_own_seed_makes_draws_repeat(monkeypatch):
    def collect_keys(*overrides):
        pl.seed_everything(5, verbose=False)
        data = load_datamodule("dummy", ["dataset.sampling=poisson", "dataset.train_size=64", "seed=5", *overrides])
        return [batch["__key__"] for batch in data.train_dataloader()]

    monkeypatch.setenv("PL_GLOBAL_SEED", "5")  # So that what seed_everything sets is undone.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    assert collect_keys() != collect_keys()
    assert collect_keys("dataset.seed=5") == collect_keys("dataset.seed=5")


def test_an_empty_draw_has_every_field_even_when_it_is_first(table):
    options = {"fields": None, "collate": Pad(lengths="tokens"), "dtypes": {"integers": "int64"}}
    loaders = (list(create_poisson_loader(table, 1, seed=seed, **options)) for seed in range(50))
    batches = next(batches for batches in loaders if batches[0]["batch_size"] == 0)
    empty, full = batches[0], max(batches, key=lambda batch: batch["batch_size"])
    assert len(batches) == COUNT and empty.keys() == full.keys()
    assert empty["__key__"] == empty["metadata"]["name"] == []
    assert (empty["pair"].shape, empty["pair"].dtype) == ((0, 2), torch.float16)
    for name in ("row", "tokens", "tokens_length"):
        assert (len(empty[name]), empty[name].ndim, empty[name].dtype) == (0, full[name].ndim, torch.int64)


@pytest.mark.parametrize("seed", [None, 4])
def test_resume_keeps_the_step_count(table, seed):
    loader = create_poisson_loader(table, 6, seed=seed)
    collect_draws(loader)
    batches = iter(loader)
    collect_draws(itertools.islice(batches, 3))
    state = json.loads(json.dumps(loader.state_dict()))
    rest = collect_draws(batches)

    resumed = create_poisson_loader(table, 6, seed=seed)
    resumed.load_state_dict(state)
    assert resumed.steps_taken == 13
    again = collect_draws(resumed)
    assert (len(again), resumed.steps_taken) == (7, 20)
    assert (again == rest) == (seed is not None)
    with pytest.raises(DataError, match="expected batch size"):
        create_poisson_loader(table, 5, seed=seed).load_state_dict(state)


def test_a_secret_state_holds_nothing_of_the_draws(table):
    first, second = create_poisson_loader(table, 6), create_poisson_loader(table, 6)
    assert collect_draws(itertools.islice(first, 5)) != collect_draws(itertools.islice(second, 5))
    assert first.state_dict() == second.state_dict()


def test_shards_and_dummy_data_draw_too_but_never_in_evaluation(tmp_path):
    shard = write_shards(tmp_path / "shards", [20])
    options = {"batch_size": 2, "num_workers": 0, "sampling": "poisson", "seed": 0}
    for data in (
        WebdatasetDataModule(shard, shard, **options),
        DummyDataModule({"x": [1]}, {"x": "binary"}, train_size=20, val_size=20, **options),
    ):
        sizes = [batch["batch_size"] for batch in data.train_dataloader()]
        assert len(sizes) == 10 and len(set(sizes)) > 1
        assert [key for batch in data.val_dataloader() for key in batch["__key__"]] == list(map(str, range(20)))


class RepeatTwice(Transform):
    fields = ("row",)

    def __call__(self, samples):
        for sample in samples:
            yield from (sample, sample)


def test_configs_that_invalidate_privacy_accounting_are_rejected(tmp_path, table):
    for transform in (SampleSlices(2, ["pair"]), RepeatTwice()):
        with pytest.raises(ConfigError, match="accounting"):
            create_poisson_loader(table, 2, train_transforms={"more": transform})
    with pytest.raises(DataError, match=f"{COUNT} .* {COUNT + 1}"):
        create_poisson_loader(table, COUNT + 1)
    shard = write_tar(tmp_path / "0.tar", [(f"{key}.txt", "x") for key in range(4)])
    with pytest.raises(ConfigError, match="accounting"):
        WebdatasetDataModule(f"pipe:cat {shard}", batch_size=1, sampling="poisson").train_dataloader()
