import json
import logging
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from ocldata import DummyDataModule, WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import ConfigError, DataError, SampleError
from tests.support.batches import assert_same, concatenate_rank_batches, create_image, create_rank_loaders, get_keys
from tests.support.tars import write_shards


def create_members(number):
    return {"image.npy": create_image(number), "number.cls": number}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", [10, 20, 3, 17], create_members)


def add_noise(sample):
    return {**sample, "noise": random.random() + np.random.rand() + torch.rand(()).item()}


BUILTIN_TRANSFORMS = {"a": T.Resize(20), "b": T.RandomResizedCrop(8), "c": T.RandomHorizontalFlip(), "d": T.Normalize()}
USER_TRANSFORMS = {
    "a": T.SimpleTransform({"image": v2.Compose([v2.ToImage(), v2.RandomCrop(8), v2.ColorJitter(0.5)])}),
    "b": T.Map(add_noise),
    "c": T.Filter(lambda number: number % 5, ["number"]),
}


def test_epochs_are_global_shuffles_that_drop_the_last_batch(shards):
    loader = WebdatasetDataModule(shards, batch_size=8).train_dataloader()
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 6 and {batch["batch_size"] for batch in first} == {8}
    assert len(set(get_keys(first))) == len(set(get_keys(second))) == 48 and get_keys(first) != get_keys(second)
    assert all(np.ptp(batch["number"].numpy()) > 20 for batch in first)  # No shard spans so many.
    for batch in first:
        assert_same(batch["image"], torch.from_numpy(np.stack([create_image(int(key)) for key in batch["__key__"]])))


def test_a_second_loader_continues_with_the_next_epoch(shards):
    data, loader = WebdatasetDataModule(shards), WebdatasetDataModule(shards).train_dataloader()
    assert [get_keys(data.train_dataloader()) for _ in range(3)] == [get_keys(loader) for _ in range(3)]


def test_iterating_another_loader_does_not_change_the_saved_state(shards):
    datamodule, later = (WebdatasetDataModule(shards, batch_size=4, fields="number") for _ in range(2))
    loader, resumed = datamodule.train_dataloader(), later.train_dataloader()
    next(batches := iter(loader))
    next(iter(datamodule.train_dataloader()))
    resumed.load_state_dict(loader.state_dict())
    assert get_keys(resumed) == get_keys(batches)


def test_evaluation_is_in_stored_order_and_keeps_the_last_batch(shards):
    data = WebdatasetDataModule(None, shards, shards, batch_size=8, eval_batch_size=16)
    for loader, samples in [(data.val_dataloader(), data.val_data_iterator()), (data.test_dataloader(), None)]:
        assert [batch["batch_size"] for batch in loader] == [16, 16, 16, 2]
        assert get_keys(loader) == [str(number) for number in range(50)]
        assert samples is None or [sample["number"] for sample in samples] == list(range(50))


@pytest.mark.parametrize("transforms", [BUILTIN_TRANSFORMS, USER_TRANSFORMS], ids=["builtin", "user"])
def test_batches_depend_on_neither_workers_nor_ranks(shards, transforms, monkeypatch):
    def create_loader(workers):
        data = WebdatasetDataModule(
            shards, train_transforms=transforms, num_workers=workers, global_batch_size=12, seed=3
        )
        return data.train_dataloader()

    reference = create_loader(0)
    expected = [list(reference), list(reference)]
    for loaders in (
        [create_loader(1)],
        [create_loader(2)],
        create_rank_loaders(monkeypatch, 3, lambda: create_loader(0)),
    ):
        assert_same([concatenate_rank_batches(loaders), concatenate_rank_batches(loaders)], expected)
    images = [
        {k: i for batch in epoch for k, i in zip(batch["__key__"], batch["image"], strict=True)} for epoch in expected
    ]
    assert not any(torch.equal(images[0][key], images[1][key]) for key in images[0].keys() & images[1].keys())


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_preserves_the_global_generators(shards, workers):
    def draw_numbers():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_generators():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed_generators()
    expected = [draw_numbers() for _ in range(5)]
    seed_generators()
    loader = WebdatasetDataModule(
        shards, batch_size=8, train_transforms=USER_TRANSFORMS, num_workers=workers
    ).train_dataloader()
    assert [draw_numbers() for _ in loader] == expected


def test_the_seed_defaults_to_that_of_seed_everything(shards, monkeypatch):
    def get_order(**options):
        return get_keys(WebdatasetDataModule(shards, **options).train_dataloader())

    assert get_order() == get_order(seed=0) != get_order(seed=5)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert get_order() == get_order(seed=5) != get_order(seed=0)


@pytest.mark.parametrize(("size", "world_size"), [(21, 2), (1, 2), (9, 4)])
def test_ranks_evaluate_each_sample_once_in_equal_steps(tmp_path, monkeypatch, size, world_size):
    shards = write_shards(tmp_path, [size], create_members)
    options = {"val_shards": shards, "batch_size": 2, "eval_transforms": {"a": T.Normalize()}, "fields": "number"}
    loaders = create_rank_loaders(monkeypatch, world_size, lambda: WebdatasetDataModule(**options).val_dataloader())
    assert get_keys(concatenate_rank_batches(loaders)) == [str(number) for number in range(size)]
    empty = list(loaders[-1])[-1]
    assert_same(
        empty,
        {"__key__": [], "image": torch.empty(0, 3, 24, 32), "number": torch.empty(0, dtype=int), "batch_size": 0},
    )


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 9), st.sampled_from([1, 2, 3]), st.sampled_from([6, 12, 18]))
def test_resume_continues_on_any_ranks_and_batch_size(shards, monkeypatch, step_count, world_size, batch_size):
    def create_loader(size):
        return WebdatasetDataModule(
            shards, train_transforms=BUILTIN_TRANSFORMS, global_batch_size=size, num_workers=0
        ).train_dataloader()

    reference = create_loader(1)
    epochs = [get_keys(reference) for _ in range(3)]
    before = create_loader(6)
    stream = (batch for _ in range(2) for batch in before)
    for _ in range(step_count):
        next(stream)
    loaders = create_rank_loaders(monkeypatch, world_size, lambda: create_loader(batch_size))
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(before.state_dict())))
    epoch, position = step_count // 8, step_count % 8 * 6
    if 50 - position < batch_size:
        epoch, position = epoch + 1, 0
    assert (
        get_keys(concatenate_rank_batches(loaders))
        == epochs[epoch][position:][: (50 - position) // batch_size * batch_size]
    )
    assert get_keys(concatenate_rank_batches(loaders)) == epochs[epoch + 1][: 50 // batch_size * batch_size]


def test_resume_reads_nothing_earlier_and_survives_a_move(shards, tmp_path):
    seen = []
    transforms = {"a": T.Map(lambda sample: seen.append(sample["__key__"]) or sample)}
    data = WebdatasetDataModule(shards, batch_size=10)
    batches = iter(data.train_dataloader())
    next(batches), next(batches)
    state, remainder = data.state_dict(), get_keys(batches)
    moved = WebdatasetDataModule(
        shutil.move(shards, tmp_path / "moved"), None, None, 10, None, transforms, num_workers=0
    )
    moved.load_state_dict(state)
    assert get_keys(moved.train_dataloader()) == remainder == seen


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([10, 20], {}, "number of stored samples changed, from 50 to 30"),
        ([50], {}, "keys or sizes"),
        (None, {"seed": 1}, "seed changed, from 0 to 1"),
        (None, {"train_subset": {"first": 40}}, "subsets"),
    ],
)
def test_resume_on_other_data_names_what_changed(shards, tmp_path, sizes, options, message):
    loader = WebdatasetDataModule(shards, batch_size=8).train_dataloader()
    next(iter(loader))
    other = write_shards(tmp_path / "other", sizes) if sizes else shards
    with pytest.raises(DataError, match=message):
        WebdatasetDataModule(other, batch_size=8, **options).train_dataloader().load_state_dict(loader.state_dict())


def test_only_declared_fields_are_read(tmp_path):
    shards = write_shards(tmp_path, [4], lambda n: {"a.cls": n, "b.cls": n, "broken.npy": b"no array"})
    data = WebdatasetDataModule(shards, None, None, 4, None, {"t": T.DuplicateFields({"a": "c"})}, fields=["b"])
    assert set(next(iter(data.train_dataloader()))) == {"__key__", "a", "b", "c", "batch_size"}
    with pytest.raises(SampleError, match=r"shard-000000.tar, key '\d': field 'broken'"):
        list(WebdatasetDataModule(shards, batch_size=4).train_dataloader())


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_omits_only_bad_samples_and_keeps_ranks_synchronized(tmp_path, monkeypatch, caplog, workers):
    bad = {2, 3, 9}
    shards = write_shards(tmp_path, [12], lambda n: {"image.npy": b"cut" if n in bad else create_image(n)})
    options = {"batch_size": 2, "eval_transforms": BUILTIN_TRANSFORMS, "on_error": "skip", "num_workers": workers}
    loaders = create_rank_loaders(
        monkeypatch, 2, lambda: WebdatasetDataModule(None, shards, **options).val_dataloader()
    )
    batches = concatenate_rank_batches(loaders)
    assert get_keys(batches) == [str(n) for n in range(12) if n not in bad]
    assert [loader.skipped for loader in loaders] == [1, 2] and "key '9': field 'image'" in caplog.text
    valid_shards = write_shards(tmp_path / "sound", [12], create_members)
    expected = torch.cat(
        [batch["image"] for batch in WebdatasetDataModule(None, valid_shards, **options).val_dataloader()]
    )
    assert_same(torch.cat([batch["image"] for batch in batches]), expected[[n for n in range(12) if n not in bad]])


def test_held_batches_are_never_overwritten(tmp_path):
    shards = write_shards(tmp_path, [48], lambda n: {"image.npy": create_image(n, 96, 96)})
    loader = WebdatasetDataModule(
        shards, None, None, 4, None, {"a": T.Normalize(mean=0, std=1 / 255)}
    ).train_dataloader()
    held = [(batch["__key__"][1], batch["image"][1, 0].numpy()) for _ in range(4) for batch in loader]
    for key, view in held:
        np.testing.assert_array_equal(view, create_image(int(key), 96, 96)[..., 0])


def test_a_stated_size_is_logged_and_changes_nothing(shards, caplog):
    with caplog.at_level(logging.WARNING):
        assert len(WebdatasetDataModule(shards, batch_size=10, train_size=1000).train_dataloader()) == 5
    assert "train_size is 1000, but the data holds 50" in caplog.text


def test_subsets(shards):
    def select_numbers(**choice):
        return list(map(int, get_keys(WebdatasetDataModule(None, shards, val_subset=choice).val_dataloader())))

    assert select_numbers(first=7) == list(range(7)) and select_numbers(skip=45) == list(range(45, 50))
    majority, remainder = select_numbers(fraction=0.8, seed=1), select_numbers(fraction=[0.8, 1], seed=1)
    assert (
        len(majority) == 40
        and sorted(majority + remainder) == list(range(50))
        and remainder != select_numbers(fraction=[0.8, 1], seed=2)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train_shards": None}, ValueError, "at least one of the splits"),
        ({"train_shards": None, "val_shards": "x.tar"}, ValueError, "no train split"),
        ({"batch_size": 64}, DataError, "50 training samples, fewer than one global batch of 64"),
        ({"batch_size": 0}, ConfigError, "batch_size must be at least 1"),
        ({"collate": "padd"}, ConfigError, "Did you mean 'pad'"),
        ({"fields": ["imag"]}, ConfigError, "fields names the unknown field 'imag'. Did you mean 'image'"),
        ({"dtypes": {"numbr": "int8"}}, ConfigError, "dtypes names the unknown field 'numbr'"),
        ({"decode": {"mask": "labels"}}, ConfigError, "decode names the unknown field 'mask'"),
        ({"train_subset": {"frist": 3}}, ConfigError, "Did you mean 'first'"),
        ({"train_subset": {"fraction": 2}}, ConfigError, "within 0 and 1"),
        ({"train_transforms": {"t2": T.Normalize(), "t10": T.Resize(4)}}, ConfigError, "'t10' would run before 't2'"),
        ({"train_transforms": {"a": abs}}, ConfigError, "train_transforms.a is a builtin"),
        ({"train_transforms": {"a": T.Filter(lambda n: n < 0, "number")}}, DataError, "None of the 50 samples"),
    ],
)
def test_invalid_options_are_refused_before_training(shards, options, error, message):
    with pytest.raises(error, match=message):
        WebdatasetDataModule(**{"train_shards": shards, **options}).train_dataloader()


def test_a_global_batch_must_divide_over_the_ranks(shards, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ConfigError, match="global_batch_size=8 does not divide over 3 ranks"):
        WebdatasetDataModule(shards, global_batch_size=8).train_dataloader()


def test_dummy_data():
    types = {
        "a": "image",
        "b": "binary",
        "c": "uniform",
        "d": "categorical_256",
        "e": "categorical_250_300",
        "f": "mask",
    }
    shapes = dict.fromkeys(types, (3, 40, 40))
    double = {"t": T.SimpleTransform({"c": lambda c: c * 2}, batch_transform=True)}
    data = DummyDataModule(shapes, types)
    batches = list(data.train_dataloader())
    assert [batch["batch_size"] for batch in batches] == [4, 4, 4, 1] and len(data.val_dataloader()) == 2
    assert sorted(get_keys(batches), key=int) == [str(number) for number in range(13)]
    batch = batches[0]
    assert [batch[name].dtype for name in "abcde"] == [torch.uint8, torch.bool, torch.float32, torch.uint8, torch.int64]
    assert [int(value) for name in "de" for value in batch[name].aminmax()] == [0, 255, 250, 299]
    assert 0 <= batch["c"].min() < batch["c"].max() < 1 and (batch["f"].sum(1) == 1).all()
    assert_same(
        next(iter(DummyDataModule(shapes, types, train_transforms=double).train_dataloader()))["c"], batch["c"] * 2
    )
    with pytest.raises(ValueError, match=r"data_types.a: cannot generate 'imag'. Did you mean 'image'"):
        DummyDataModule({"a": [1]}, {"a": "imag"})
