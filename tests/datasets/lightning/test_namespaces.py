"""Datamodules and callbacks work under `pytorch_lightning` and `lightning.pytorch`, in any import order."""

import importlib
import pickle
import subprocess
import sys

import pytest
import torch

from ocldata import MixedDataModule, WebdatasetDataModule
from ocldata.datasets.lightning.namespaces import NAMESPACES, get_namespace
from tests.support.tars import write_shards
from tests.support.training import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=NAMESPACES)
def namespace(request):
    for name in NAMESPACES:
        importlib.import_module(name)
    return sys.modules[request.param]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards") / "train", [22])


def create_datamodule(shards, datamodule_class=WebdatasetDataModule):
    return datamodule_class(shards, shards, shards, batch_size=4, num_workers=0)


def create_model(namespace):
    class Model(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.lr, self.keys, self.hooks = torch.nn.Parameter(torch.ones(())), 0.1, [], set()

        def training_step(self, batch):
            self.keys.append(batch["__key__"])
            return self.weight.square()

        def test_step(self, batch):
            self.log("mean", batch["number"].float().mean())

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.hooks.add("before")
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.hooks.add("transfer")
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.hooks.add("after")
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    return Model()


def fit_model(namespace, *arguments, **keywords):
    make_trainer(namespace, max_epochs=2).fit(model := create_model(namespace), *arguments, **keywords)
    return model


def test_get_namespace_accepts_instances_and_classes(namespace):
    model = create_model(namespace)
    assert get_namespace(model) is get_namespace(type(model)) is get_namespace(namespace.Trainer) is namespace


def test_fit_accepts_a_datamodule_by_position_or_keyword_and_calls_the_model_hooks(namespace, shards):
    loader = create_datamodule(shards).train_dataloader()
    expected = [batch["__key__"] for _ in range(2) for batch in loader]
    copied = pickle.loads(pickle.dumps(create_datamodule(shards)))
    for model in (fit_model(namespace, create_datamodule(shards)), fit_model(namespace, datamodule=copied)):
        assert model.keys == expected
        assert model.hooks == {"before", "transfer", "after"}


def test_one_mixture_serves_trainers_of_both_namespaces(shards):
    mixture = MixedDataModule({"a": create_datamodule(shards), "b": create_datamodule(shards)}, batch_size=5)
    for namespace in map(importlib.import_module, NAMESPACES):
        scores = make_trainer(namespace).test(model := create_model(namespace), mixture, verbose=False)
        assert scores == [{"mean": pytest.approx(10.5)}] and len(model.hooks) == 3


def test_hooks_of_subclasses_and_mixins_are_called(namespace, shards):
    calls = set()

    class Mixin(namespace.LightningDataModule):
        def prepare_data(self):
            calls.add("prepare")

    class Subclass(WebdatasetDataModule, Mixin):
        def __init__(self, *arguments, batch_size, num_workers):
            super().__init__(*arguments, batch_size=batch_size, num_workers=num_workers)
            self.save_hyperparameters("batch_size")

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            calls.add("transfer")
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    assert fit_model(namespace, datamodule := create_datamodule(shards, Subclass)).hooks == {"before", "after"}
    assert calls == {"prepare", "transfer"} and datamodule.hparams == {"batch_size": 4}


def test_tuner_leaves_training_at_the_first_batch(namespace, shards, tmp_path):
    model, datamodule = create_model(namespace), create_datamodule(shards)
    trainer = make_trainer(namespace, max_epochs=2, default_root_dir=tmp_path)
    tuner = importlib.import_module(f"{namespace.__name__}.tuner").Tuner(trainer)
    assert tuner.scale_batch_size(model, datamodule=datamodule, max_trials=2) == datamodule.batch_size > 2
    assert tuner.lr_find(model, datamodule=datamodule, num_training=7).results["loss"]
    model.keys = []
    trainer.fit(model, datamodule)
    reference = WebdatasetDataModule(shards, batch_size=datamodule.batch_size, num_workers=0)
    assert model.keys == fit_model(namespace, reference).keys


def test_printing_a_datamodule_creates_no_loader(shards):
    datamodule = create_datamodule(shards)
    assert "WebdatasetDataModule" in str(datamodule) and not datamodule.loaders


@pytest.mark.usefixtures("warm_subprocesses")
def test_the_other_namespace_is_not_imported_and_works_when_imported_late():
    """test_distributed.py covers the opposite order."""
    script = """
import lightning, ocldata, sys
datamodule = ocldata.WebdatasetDataModule("unused.tar")
assert "pytorch_lightning" not in sys.modules
import pytorch_lightning
assert isinstance(datamodule, pytorch_lightning.LightningDataModule)
assert issubclass(ocldata.datasets.lightning.namespaces.Callback, pytorch_lightning.Callback)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
