"""A resumed Trainer continues exactly as an uninterrupted one."""

import shutil

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils._pytree import tree_leaves

from ocldata import WebdatasetDataModule
from ocldata.datasets.lightning.namespaces import Callback
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import Filter, SimpleTransform
from tests.support.tars import write_shards
from tests.support.training import DropSevenths, add_jitter, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Steps:
    """Its weight depends on every batch, on their order and on the learning rate."""

    def __init__(self, schedule=None, fail_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.schedule, self.fail_at, self.events = schedule, fail_at, []

    def training_step(self, batch, index):
        if (self.current_epoch, index) == self.fail_at:
            raise ZeroDivisionError
        logger_step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.events.append(("train", self.current_epoch, index, self.global_step, logger_step, get_numbers(batch)))
        return (self.weight - sum(tree_leaves(get_numbers(batch))) / 100) ** 2

    def validation_step(self, batch, index):
        self.events.append(("val", self.current_epoch, index, self.global_step, get_numbers(batch)))
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.SGD(self.parameters(), 0.05, momentum=0.5), torch.optim.lr_scheduler
        if self.schedule == "estimated":
            steps = max(self.trainer.estimated_stepping_batches, 1)
            return [optimizer], [{"scheduler": schedulers.LinearLR(optimizer, total_iters=steps), "interval": "step"}]
        if self.schedule == "plateau":
            scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "constant"}]
        return [optimizer], [schedulers.ExponentialLR(optimizer, 0.7)]


class Model(Steps, pl.LightningModule):
    pass


class UnifiedModel(Steps, lightning.LightningModule):
    pass


def get_numbers(batch):
    if isinstance(batch, list) or (batch and "number" not in batch):
        return [get_numbers(part) for part in (batch if isinstance(batch, list) else batch.values())]
    return batch["number"].tolist() if batch else []


class SaveInEveryHook(Callback):
    """Saves in every hook, and records the model's event count."""

    def __init__(self, directory):
        self.directory, self.saved = directory, []
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, model, *_, hook=hook: self.save(trainer, model, hook))

    def save(self, trainer, model, hook):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(path := self.directory / f"{len(self.saved)}.ckpt")
            self.saved.append((hook, len(model.events), path))


HOOKS = [
    *(f"on_train_{hook}" for hook in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")),
    *(f"on_validation_{hook}" for hook in ("start", "batch_start", "batch_end", "end")),
]


class ReadFirstBatches(Callback):
    def __init__(self):
        for hook in ("on_fit_start", "on_train_start", "on_train_batch_end", "on_validation_end"):
            setattr(self, hook, self.read_batches)

    def read_batches(self, trainer, *_):
        for loader in (trainer.datamodule.train_dataloader(), trainer.datamodule.val_dataloader()):
            assert len(loader) > 0 and next(iter(loader))["batch_size"] >= 0

    def on_train_epoch_start(self, trainer, model):
        self.read_batches(trainer)
        next(iter(trainer.train_dataloader))


class RestoresLate(pl.strategies.SingleDeviceStrategy):
    restore_checkpoint_after_setup = True  # As FSDP and DeepSpeed do.


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    return write_shards(directory / "train", [5, 17]), write_shards(directory / "val", [6], first=100)


def create_datamodule(shards, streaming=False, **options):
    transforms = {"a": SimpleTransform({"number": add_jitter}, False), "b": DropSevenths() if streaming else None}
    return WebdatasetDataModule(
        *shards, **{"batch_size": 4, "num_workers": 0, "train_transforms": transforms} | options
    )


def fit_model(
    shards, checkpoint=None, callbacks=(), *, data=None, schedule=None, direct=False, reads_ahead=False, **options
):
    namespace, combine = options.pop("namespace", pl), options.pop("combine", None)
    model = (Model if namespace is pl else UnifiedModel)(schedule, options.pop("fail_at", None))
    datamodule = create_datamodule(shards, **data or {})
    if combine:
        create_loader = datamodule.train_dataloader
        short = create_datamodule((shards[1],), **{"batch_size": 3} | (data or {}))
        datamodule.train_dataloader = lambda: combine(create_loader, short.train_dataloader)
    limits = {} if "max_steps" in options else {"max_epochs": 3}
    if options.pop("late", False):
        options["strategy"] = RestoresLate()
    trainer = make_trainer(namespace, callbacks=[*callbacks, *[ReadFirstBatches()] * reads_ahead], **limits | options)
    loaders = (datamodule.train_dataloader(), datamodule.val_dataloader()) if direct else (datamodule,)
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    return model, datamodule


def get_training_events(events):
    return [event for event in events if event[0] == "train"]


def check_resume(shards, expected, expected_datamodule, hook, count, path, options):
    """`count` events of the uninterrupted model `expected` had been recorded when `hook` saved to `path`."""
    before, after = expected.events[:count], expected.events[count:]
    step = torch.load(path)["global_step"]
    accumulated = [event for event in get_training_events(before) if event[3] == step]
    remaining = accumulated + get_training_events(after)
    if remaining and remaining[0][2] and options.get("data", {}).get("streaming"):
        with pytest.raises(ConfigError, match="middle of an epoch, because transform 'b'"):
            fit_model(shards, path, **options)
        return
    model, datamodule = fit_model(shards, path, **options)
    context = f"saved in {hook} after {before[-1:]}"
    assert get_training_events(model.events) == remaining, context
    if remaining:
        first = expected.events.index(remaining[0])
        leading_events = model.events[: model.events.index(remaining[0])]
        assert model.events[len(leading_events) :] == expected.events[first:], context
        # Within an epoch, a validation that was due or under way is run completely.
        if remaining[0][2] and (count < first or hook == "on_validation_batch_end") and not accumulated:
            assert (
                leading_events == expected.events[expected.events.index(get_training_events(before)[-1]) + 1 : first]
            ), context
        elif "num_sanity_val_steps" not in options:
            assert not leading_events, context
    if options.get("schedule") != "plateau" or hook == "on_train_epoch_start" or (remaining and remaining[0][2]):
        assert model.weight == expected.weight, context
    if not options.get("reads_ahead") and not options.get("data", {}).get("streaming"):
        assert datamodule.loaders["train"].steps_taken == expected_datamodule.loaders["train"].steps_taken, context


def combine_dict(create_long_loader, create_short_loader):
    return {"short": create_short_loader(), "long": create_long_loader()}


SETTINGS = {
    "epochs": {},
    "steps": {"max_steps": 13, "schedule": "estimated"},
    "no validation": {"limit_val_batches": 0, "max_steps": 15},
    "validation within epochs": {"val_check_interval": 2, "schedule": "estimated"},
    "validation across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 12},
    "accumulation": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "limit": {"limit_train_batches": 3, "accumulate_grad_batches": 2, "max_steps": 6},
    "fractional limit": {"limit_train_batches": 0.8, "schedule": "estimated", "num_sanity_val_steps": 1},
    "reload": {"reload_dataloaders_every_n_epochs": 1, "schedule": "estimated"},
    "plateau": {"schedule": "plateau", "max_epochs": 4},
    "poisson": {"data": {"sampling": "poisson", "seed": 1}, "accumulate_grad_batches": 2},
    "streaming": {"data": {"streaming": True}, "reload_dataloaders_every_n_epochs": 1, "schedule": "estimated"},
    "restored late": {"late": True, "schedule": "estimated"},
    "callback reads batches": {"reads_ahead": True},
    "direct": {"direct": True, "accumulate_grad_batches": 2},
    "direct and estimated": {"direct": True, "schedule": "estimated", "max_steps": 13},
    "direct and restored late": {"direct": True, "late": True, "schedule": "estimated"},
    "lightning.pytorch": {"namespace": lightning.pytorch, "val_check_interval": 2, "accumulate_grad_batches": 2},
    "lightning.pytorch direct": {"namespace": lightning.pytorch, "direct": True, "schedule": "estimated"},
    "dict": {"combine": combine_dict, "accumulate_grad_batches": 2, "val_check_interval": 3},
    "dict reloaded": {"combine": combine_dict, "reload_dataloaders_every_n_epochs": 1, "schedule": "estimated"},
    "list of one split": {"combine": lambda long, short: [short(), long(), long()], "direct": True, "max_steps": 13},
    "max_size": {"combine": lambda long, short: CombinedLoader([short(), long()], "max_size")},
    "min_size": {"combine": lambda long, short: CombinedLoader([long(), short()], "min_size"), "late": True},
}


def check_checkpoints(shards, directory, options, select=lambda saved: saved):
    saver = SaveInEveryHook(directory)
    expected, datamodule = fit_model(shards, callbacks=[saver], **options)
    assert fit_model(shards, **options | {"reads_ahead": False})[0].events == expected.events
    for saved in select(saver.saved):
        check_resume(shards, expected, datamodule, *saved, options)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoint_from_any_hook_resumes_exactly(shards, tmp_path, name):
    def select_second_epoch(saved):
        starts = [number for number, (hook, *_) in enumerate(saved) if hook == "on_train_epoch_start"]
        return saved[starts[1] : starts[2]][:: 1 if name in ("epochs", "validation within epochs") else 3]

    check_checkpoints(shards, tmp_path, SETTINGS[name], select_second_epoch)


@pytest.mark.parametrize(
    "options",
    [{}, {"direct": True}, {"combine": combine_dict}, {"combine": combine_dict, "direct": True}],
    ids=["datamodule", "loader", "dict from datamodule", "dict"],
)
@pytest.mark.parametrize("stops", [(3, 4), (5, 7), (12, 14)])
def test_stopping_on_max_steps_twice(shards, tmp_path, stops, options):
    expected, _ = fit_model(shards, **options)
    events, path = [], None
    for steps in stops:
        model, _ = fit_model(shards, path, max_steps=steps, **options)
        if steps % 2 and not options:
            model.trainer.validate(Model(), datamodule=model.trainer.datamodule, verbose=False)
            model.trainer.strategy.connect(model)
        model.trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        events += model.events
    model, _ = fit_model(shards, path, **options)
    assert events + model.events == expected.events
    assert model.weight == expected.weight


@pytest.mark.parametrize("fail_at", [(0, 2), (1, 0), (1, 3), (1, 4)])
def test_a_checkpoint_saved_on_an_exception(shards, tmp_path, fail_at):
    expected, _ = fit_model(shards, accumulate_grad_batches=2)
    saver = pl.callbacks.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit_model(shards, None, [saver], accumulate_grad_batches=2, fail_at=fail_at, enable_checkpointing=True)
    model, _ = fit_model(shards, tmp_path / "on_exception.ckpt", accumulate_grad_batches=2)
    assert model.events[0][:3] == ("train", fail_at[0], fail_at[1] // 2 * 2)
    assert model.events == expected.events[-len(model.events) :]
    assert model.weight == expected.weight


def fit_and_save(shards, path, steps, checkpoint=None, **data):
    model, _ = fit_model(shards, checkpoint, max_steps=steps, data=data)
    model.trainer.save_checkpoint(path)
    return model


def get_epoch_samples(events, epoch):
    return [number for event in get_training_events(events) if event[1] == epoch for number in event[-1]]


@pytest.mark.parametrize("sizes", [(4, 2, 1), (2, 8, 2), (1, 3, 2), (3, 5, 7)])
def test_other_batch_sizes_and_workers_repeat_and_skip_nothing(shards, tmp_path, sizes):
    expected, _ = fit_model(shards, data={"batch_size": 1})
    first = fit_and_save(shards, tmp_path / "1.ckpt", 1, batch_size=sizes[0])
    second = fit_and_save(shards, tmp_path / "2.ckpt", 2, tmp_path / "1.ckpt", batch_size=sizes[1])
    third, _ = fit_model(shards, tmp_path / "2.ckpt", data={"batch_size": sizes[2], "num_workers": 2 * (sizes[2] == 7)})
    events = first.events + second.events + third.events
    assert (
        get_epoch_samples(events, 0)
        == get_epoch_samples(expected.events, 0)[: 22 - (22 - sizes[0] - sizes[1]) % sizes[2]]
    )
    assert get_epoch_samples(events, 1) == get_epoch_samples(expected.events, 1)[: 22 - 22 % sizes[2]]
    assert {event[1] for event in third.events if event[0] == "val"} == {0, 1, 2}


def test_dict_of_loaders_resumes_with_another_batch_size(shards, tmp_path):
    options = {"combine": combine_dict, "direct": True, "limit_val_batches": 0}
    expected, _ = fit_model(shards, data={"batch_size": 1}, max_epochs=1, **options)
    first, _ = fit_model(shards, data={"batch_size": 2}, max_steps=4, **options)
    first.trainer.save_checkpoint(path := tmp_path / "1.ckpt")
    second, _ = fit_model(shards, path, data={"batch_size": 1}, max_epochs=1, **options)
    for index in range(2):
        actual_numbers = [number for event in first.events + second.events for number in event[-1][index]]
        assert actual_numbers == [number for event in expected.events for number in event[-1][index]]


def test_unseeded_poisson_draws_keep_their_step_count(shards, tmp_path):
    first = fit_and_save(shards, tmp_path / "1.ckpt", 7, sampling="poisson")
    second, datamodule = fit_model(shards, tmp_path / "1.ckpt", data={"sampling": "poisson"})
    steps = [event[1:3] for event in get_training_events(first.events + second.events)]
    assert steps == [(epoch, index) for epoch in range(3) for index in range(5)]
    assert datamodule.loaders["train"].steps_taken == 15


def test_moved_shards_resume_and_other_data_does_not(shards, tmp_path):
    expected, _ = fit_model(shards)
    first = fit_and_save(shards, path := tmp_path / "1.ckpt", 2)
    moved = shutil.copytree(shards[0], tmp_path / "moved")
    assert first.events + fit_model((moved, shards[1]), path)[0].events == expected.events
    for train, data, change in [
        (write_shards(tmp_path / "more", [23]), {}, "number of stored samples changed, from 22 to 23"),
        (write_shards(tmp_path / "other", [22], first=1), {}, "keys or sizes of the samples changed"),
        (moved, {"train_transforms": {"a": Filter(bool, ["number"])}}, "filters, slices and subsets leave changed"),
        (moved, {"seed": 5}, "seed changed, from 0 to 5"),
    ]:
        for options in ({}, {"direct": True, "schedule": "estimated"}):
            with pytest.raises(DataError, match=change):
                fit_model((train, shards[1]), path, data=data, **options)


VERSION_1 = {
    "version": 1,
    "epoch": 1,
    "position": 8,
    "steps": 7,
    "data": {
        "the number of stored samples": 22,
        "the keys or sizes of the samples": "cc32ad0a67be3934a06743947333246b",
        "the samples that filters, slices and subsets leave": "all",
        "the shuffle window": "all",
    },
    "order": {"the sampling": "shuffle", "the seed": 3},
}


def test_a_state_of_version_1_still_resumes(shards):
    """Never change these values: users' checkpoints rely on them."""
    datamodule = create_datamodule(shards, seed=3, train_transforms=None)
    datamodule.load_state_dict(VERSION_1)
    loader = datamodule.train_dataloader()
    assert [get_numbers(batch) for batch in loader] == [[13, 3, 15, 19], [8, 2, 20, 10], [17, 6, 1, 11]]
    assert get_numbers(next(iter(loader))) == [3, 0, 5, 14]
    with pytest.raises(DataError, match="version 1, not 2"):
        loader.load_state_dict(VERSION_1 | {"version": 2})


def test_validating_a_checkpoint_reads_no_training_data_and_keeps_the_position(shards, tmp_path):
    fit_and_save(shards, path := tmp_path / "1.ckpt", 7)
    model, datamodule = Model(), create_datamodule(shards, seed=9)
    make_trainer().validate(model, datamodule=datamodule, ckpt_path=path, verbose=False)
    assert [event[-1] for event in model.events] == [[100, 101, 102, 103], [104, 105]]
    assert datamodule.state_dict() == {}


def test_a_new_run_after_a_resumed_one_starts_from_the_beginning(shards, tmp_path):
    fit_and_save(shards, path := tmp_path / "1.ckpt", 2)
    _, datamodule = fit_model(shards, path, max_steps=3)
    make_trainer(max_epochs=3).fit(model := Model(), datamodule)
    assert model.events == fit_model(shards)[0].events
