"""Edits of transforms take effect in the next epoch, and never put wrong samples into the cache."""

import multiprocessing
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torchvision.transforms import v2

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import ConfigError
from tests.support.batches import assert_same, create_image
from tests.support.tars import write_shards
from tests.support.training import make_trainer

EXECUTORS = ["auto", "inline", "threads", "processes"]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", [24], lambda n: {"image.npy": create_image(n, 8, 8), "number.cls": n})


def create_datamodule(shards, transforms, **options):
    defaults = {"batch_size": 2, "fields": ["image", "number"], "shuffle_train": False, "num_workers": 1}
    return WebdatasetDataModule(shards, train_transforms=transforms, **defaults | options)


def load_numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


class Add:
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, value):
        return value + self.offset


@T.pure
class PureAdd(Add):
    pass


@T.pure(thread_safe=True)
class ThreadSafeAdd(Add):
    pass


@T.pure
class UnpicklingAdd(Add):
    def __getstate__(self):
        return {}


def create_editable_transforms():
    """Return transforms that add a total offset to `number`, and edits that each raise that offset by 1."""

    def add_closure(value):
        return value + offset + table[0] + add_closure.offset

    def edit_closure():
        nonlocal offset
        offset += 1

    def increment(function):
        return lambda: setattr(function, "offset", function.offset + 1)

    offset, table, add_closure.offset = 0, np.zeros(3, int), 0
    functions = [ThreadSafeAdd(0), PureAdd(0), UnpicklingAdd(0), T.pure(add_closure), Add(0)]
    composed = v2.Compose([PureAdd(0), Add(0)])
    transforms = {f"t{i}": T.SimpleTransform({"number": f}) for i, f in enumerate([*functions[:4], composed])}
    transforms["t5"] = T.SimpleTransform({"number": functions[4]}, batch_transform=True)
    return transforms, [
        *map(increment, functions),
        edit_closure,
        lambda: table.__iadd__(1),
        lambda: composed.transforms.insert(0, PureAdd(1)),
        lambda: composed.transforms.append(Add(1)),
        lambda: transforms.update(t6=T.SimpleTransform({"number": Add(1)})),
        lambda: transforms["t6"].transforms.update(number=Add(2)),
    ]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_edits_between_epochs_reach_every_executor(shards, executor):
    transforms, edits = create_editable_transforms()
    loader = create_datamodule(shards, transforms, executor=executor, batch_size=12).train_dataloader()
    for offset, edit in enumerate([lambda: None, *edits]):
        edit()
        assert load_numbers(loader) == list(range(offset, offset + 24))
    original = create_datamodule(shards, create_editable_transforms()[0], num_workers=0)
    assert load_numbers(original.train_dataloader()) == list(range(24))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_edits_of_builtin_transforms_and_the_collate_take_effect(shards, executor):
    def create_loader(size, mean, collate, **options):
        transforms = {"a": T.CenterCrop(size), "b": T.Normalize(mean=mean)}
        return transforms, create_datamodule(shards, transforms, collate=collate, **options).train_dataloader()

    def collate(samples):
        return {"image": torch.stack([sample["image"] for sample in samples]), "label": settings.label}

    settings = SimpleNamespace(label=0)
    transforms, loader = create_loader(6, 0.5, collate, executor=executor)
    list(loader)
    transforms["a"].size, transforms["b"].mean[:], settings.label = (4, 4), 0.25, 1
    assert_same(list(loader), list(create_loader(4, 0.25, collate, cache="off", num_workers=0)[1]))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("add_type", [PureAdd, ThreadSafeAdd])
def test_an_edit_within_an_epoch_does_not_corrupt_the_cache(shards, executor, add_type):
    add = add_type(0)
    loader = create_datamodule(shards, {"a": T.SimpleTransform({"number": add})}, executor=executor).train_dataloader()
    for index, _ in enumerate(loader):
        add.offset = 100 * (index > 0)
    for add.offset in (100, 0):
        assert load_numbers(loader) == list(range(add.offset, add.offset + 24))


def test_an_edit_while_a_thread_computes_does_not_corrupt_the_cache(shards, monkeypatch):
    def call_after_edit(self, value):
        if value == 2 and threading.current_thread() is not threading.main_thread():
            os.write(started[1], b".")
            os.read(edited[0], 1)
        return value + self.offset

    started, edited, add = os.pipe(), os.pipe(), ThreadSafeAdd(0)  # Unlike events, descriptors can be fingerprinted.
    monkeypatch.setattr(Add, "__call__", call_after_edit)
    loader = create_datamodule(shards, {"a": T.SimpleTransform({"number": add})}).train_dataloader()
    next(batches := iter(loader))
    os.read(started[0], 1)
    add.offset = 100
    os.write(edited[1], b"." * 8)
    list(batches)
    for add.offset in (100, 0):
        assert load_numbers(loader) == list(range(add.offset, add.offset + 24))
    for descriptor in (*started, *edited):
        os.close(descriptor)


def test_a_pure_function_that_is_replaced_by_a_random_one_is_no_longer_cached(shards):
    transform = T.SimpleTransform({"number": PureAdd(0)})
    loader = create_datamodule(shards, {"a": transform}, num_workers=0).train_dataloader()
    list(loader)
    transform.transforms["number"] = lambda number: np.random.rand()
    assert len({*load_numbers(loader), *load_numbers(loader)}) == 48


def test_an_edited_predicate_changes_the_length(shards):
    limit = 10
    loader = create_datamodule(shards, {"a": T.Filter(lambda number: number < limit, "number")}).train_dataloader()
    for limit in (10, 20):
        assert len(loader) == limit // 2 and load_numbers(loader) == list(range(limit))
        next(iter(loader))  # An abandoned epoch.


def test_an_edit_in_a_forked_process_does_not_corrupt_the_cache(shards):
    def edit_within_epoch():
        for _ in loader:
            add.offset = 100

    add = PureAdd(0)
    loader = create_datamodule(shards, {"a": T.SimpleTransform({"number": add})}, num_workers=0).train_dataloader()
    (process := multiprocessing.get_context("fork").Process(target=edit_within_epoch)).start()
    process.join()
    assert process.exitcode == 0 and load_numbers(loader) == list(range(24))


class EditingModel(pl.LightningModule):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.numbers, self.weight = edit, [], torch.nn.Parameter(torch.zeros(()))

    def on_train_epoch_start(self):
        self.edit(self.current_epoch)

    def training_step(self, batch, index):
        self.numbers += batch["number"].tolist()
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_edit_at_the_start_of_a_trainers_epoch_applies_to_that_epoch(shards, executor):
    add = PureAdd(0)
    model = EditingModel(lambda epoch: setattr(add, "offset", 100 + 24 * epoch))
    datamodule = create_datamodule(shards, {"a": T.SimpleTransform({"number": add})}, executor=executor, batch_size=8)
    make_trainer(max_epochs=3, limit_val_batches=0).fit(model, datamodule)
    assert model.numbers == list(range(100, 172))


@pytest.mark.filterwarnings("ignore")
def test_an_edit_of_the_length_under_a_trainer_is_refused(shards):
    limits = [10]
    datamodule = create_datamodule(shards, {"a": T.Filter(lambda number: number < limits[0], "number")})
    model = EditingModel(lambda epoch: limits.insert(0, 10 + 2 * epoch))
    with pytest.raises(ConfigError, match="12 training samples instead of 10"):
        make_trainer(max_epochs=2, limit_val_batches=0).fit(model, datamodule)


@pytest.mark.parametrize("executor", ["inline", "processes"])
@pytest.mark.parametrize("origin", ["file", "environment"])
def test_a_pure_function_that_reads_outside_state_is_not_stale(shards, tmp_path, monkeypatch, origin, executor):
    path = tmp_path / "offset"
    functions = {"file": lambda n: n + int(path.read_text()), "environment": lambda n: n + int(os.getenv("OFFSET"))}
    transforms = {"a": T.SimpleTransform({"number": functions[origin]}, pure=True)}
    for offset in (1, 2, 1):
        path.write_text(str(offset))
        monkeypatch.setenv("OFFSET", str(offset))
        loader = create_datamodule(shards, transforms, executor=executor).train_dataloader()
        assert load_numbers(loader) == load_numbers(loader) == list(range(offset, offset + 24))
    for offset in (3, 4):
        path.write_text(str(offset))
        monkeypatch.setenv("OFFSET", str(offset))
        assert load_numbers(loader) == list(range(offset, offset + 24))


@pytest.mark.parametrize("executor", ["inline", "processes"])
def test_an_edit_of_a_file_that_affects_one_sample_is_not_stale(shards, tmp_path, executor):
    for number in range(24):
        (tmp_path / f"{number}.txt").write_text(str(number))
    transforms = {"a": T.SimpleTransform({"number": lambda n: int((tmp_path / f"{n}.txt").read_text())}, pure=True)}
    loader = create_datamodule(shards, transforms, executor=executor).train_dataloader()
    assert load_numbers(loader) == list(range(24))
    store = loader.plan.stages[0].store
    assert load_numbers(loader) == list(range(24)) and loader.plan.stages[0].store is store
    (tmp_path / "23.txt").write_text("100")
    assert load_numbers(loader) == [*range(23), 100]
    (tmp_path / "22.txt").write_text("99")
    loader = create_datamodule(shards, transforms, executor=executor).train_dataloader()
    assert load_numbers(loader) == [*range(22), 99, 100]


def test_a_transform_that_is_added_or_removed_changes_the_cached_fields(shards):
    transforms = {"a": T.SimpleTransform({"number": PureAdd(0)})}
    loader = create_datamodule(shards, transforms, fields=None, num_workers=0).train_dataloader()
    assert all("image" not in batch for batch in loader)
    transforms["b"] = T.RandomCrop(4)
    assert {batch["image"].shape for batch in loader} == {(2, 4, 4, 3)}
    del transforms["b"]
    assert all("image" not in batch for batch in loader)


def test_iterate_samples_sees_edits_and_ends_other_iterators(shards):
    add = PureAdd(0)
    loader = create_datamodule(shards, {"a": T.SimpleTransform({"number": add})}).train_dataloader()
    next(batches := iter(loader))
    add.offset = 100
    assert [sample["number"] for sample in loader.iterate_samples()] == list(range(100, 124))
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(batches)
    add.offset = 0
    assert load_numbers(loader) == list(range(24))
