"""Scenarios that run on any number of ranks: `python -m tests.support.ranks ARGUMENTS`, as in the last lines."""

import importlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.distributed.fsdp import fully_shard

from ocldata import WebdatasetDataModule
from ocldata.errors import ConfigError
from ocldata.models import SlotAttentionAutoencoder
from ocldata.transforms import Filter, SimpleTransform
from tests.support.tars import write_shards
from tests.support.training import DropSevenths, add_jitter, make_trainer


def write_data(directory):
    write_shards(directory / "train", [10, 21])
    write_shards(directory / "21", [4, 17], first=100)
    write_shards(directory / "1", [1], first=200)
    write_shards(directory / "bad", [16], lambda number: {"number.cls": b"?" if number % 4 > 1 else number})
    for count in (1, 3):
        write_shards(directory / f"clips{count}", [count], create_clip)


def create_clip(number):
    rng = np.random.default_rng(number)
    masks = rng.integers(3, size=(2, 1, 8, 8)) == np.arange(3)[:, None, None]
    return {"image.npy": rng.random((2, 3, 8, 8), np.float32), "mask.npy": masks}


class LoggingSteps:
    """Logs with every reduction, and records its batches."""

    def __init__(self, results):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.norm = torch.nn.BatchNorm1d(1, affine=False)  # DDP broadcasts its buffers before a step.
        self.mean, self.total = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.precision = torchmetrics.classification.BinaryAveragePrecision()  # It keeps lists of tensors.
        self.results, self.batches, self.scores = results, {"train": [], "eval": []}, []

    def training_step(self, batch, index):
        self.batches["train"].append(batch["number"].tolist())
        self.norm(torch.tensor([[0.0], [1.0]]))
        return (self.weight - batch["number"] / 10).square().sum() / max(batch["batch_size"], 1)

    def validation_step(self, batch, index, dataloader_idx=0):
        self.batches["eval"].append(batch["number"].tolist())
        values = batch["number"].float() * (1 + self.weight) + self.norm.running_mean
        for name in ("mean", "sum", "max", "min"):
            self.log(name, getattr(values, name)(), reduce_fx=name)
            self.log(f"synced {name}", getattr(values, name)(), reduce_fx=name, sync_dist=True)
        self.log("each step", values.mean(), on_step=True, on_epoch=True, sync_dist=True)
        if (last := batch["number"] == 120).any():
            self.log("rare", values[last].mean(), batch_size=1)
        self.total.update(values)
        if not dataloader_idx:
            self.mean.update(values)
            self.precision.update(batch["number"] / 1000, (batch["number"] % 3 == 2).long())
            self.log_dict({"metric": self.mean, "precision": self.precision})

    def on_validation_epoch_end(self):
        self.log("metric at the end", self.total)

    def on_validation_end(self):
        self.scores.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    test_step, on_test_epoch_end, on_test_end = validation_step, on_validation_epoch_end, on_validation_end

    def teardown(self, stage):
        result = self.batches | {"scores": self.scores, "weight": self.weight.item()}
        Path(f"{self.results}.{self.global_rank}.json").write_text(json.dumps(result))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class ShardingSteps(LoggingSteps):
    """Evaluation gathers the parameters of two FSDP groups, and counts samples in attributes."""

    def configure_model(self):
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 1))
        self.layers.requires_grad_(False)
        for parameter in self.layers.parameters():
            parameter.fill_(0.5)
        self.counts, self.sample_count = {"samples": torch.zeros(())}, 0
        if self.trainer.world_size > 1:
            for module in (self.layers[0], self.layers):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        return super().training_step(batch, index) * 0  # `weight` is neither sharded nor averaged.

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.log("output", self.layers(batch["number"].float()[:, None]).mean())
        self.counts["samples"] += batch["batch_size"]
        self.sample_count += batch["batch_size"]
        assert self.counts["samples"] == self.sample_count == sum(map(len, self.batches["eval"]))

    test_step = validation_step


class Model(LoggingSteps, pl.LightningModule):
    """At module level, so that spawned ranks can unpickle it."""


def create_model(namespace, results, steps=LoggingSteps):
    if namespace is pl and steps is LoggingSteps:
        return Model(results)
    return type("Model", (steps, namespace.LightningModule), {})(results)


class TwoLoaders(WebdatasetDataModule):
    def val_dataloader(self):
        return [super().val_dataloader(), self.test_dataloader()]


def is_not_multiple_of_five(number):
    return number % 5 > 0


def create_datamodule(data, train="train", val="21", datamodule_class=WebdatasetDataModule, **options):
    transforms = {"a": Filter(is_not_multiple_of_five, ["number"]), "b": SimpleTransform({"number": add_jitter}, False)}
    defaults = {"global_batch_size": 4, "num_workers": 0, "train_transforms": transforms}
    return datamodule_class(data / train, data / val, data / "1", **defaults | options)


def resume_training(data, results, checkpoint, namespace=pl, **options):
    datamodule = create_datamodule(data, global_batch_size=None, batch_size=1, num_workers=2 * bool(options))
    trainer = make_trainer(namespace, max_epochs=2, **options)
    trainer.fit(create_model(namespace, results / "resumed"), datamodule, ckpt_path=checkpoint)


def run_model_parallel(data, results, namespace, mesh_shape, **options):
    """`mesh_shape` is the data-parallel and the tensor-parallel size. Without a `strategy` there is one process."""
    streaming = {"eval_transforms": {"a": DropSevenths()}, "eval_batch_size": 1}
    for name, arguments in {"1": {"val": "1"}, "streaming": streaming, "poisson": {"sampling": "poisson"}}.items():
        strategy = {"strategy": namespace.strategies.ModelParallelStrategy(*mesh_shape)} if options else {}
        trainer = make_trainer(namespace, max_epochs=2, num_sanity_val_steps=1, **options | strategy)
        model = create_model(namespace, results / f"{name} {mesh_shape}", ShardingSteps)
        trainer.fit(model, create_datamodule(data, **arguments))


def validate_slot_model(data, results, **options):
    """With one clip, the second rank has no sample."""
    for name, precision in (("1", "32-true"), ("1", "bf16-true"), ("3", "32-true")):
        torch.manual_seed(0)
        model = SlotAttentionAutoencoder(width=4)
        datamodule = WebdatasetDataModule(val_shards=data / f"clips{name}", batch_size=1, num_workers=0)
        trainer = make_trainer(precision=precision, default_root_dir=results, **options)
        (scores,) = trainer.validate(model, datamodule, verbose=False)
        (results / f"slots {name} {precision}.{trainer.global_rank}.json").write_text(json.dumps(scores))


def run_scenarios(data, results, namespace=pl, **options):
    def prepare_run(name, **limits):
        return make_trainer(namespace, **limits | options), create_model(namespace, results / name)

    def fit_model(name, datamodule):
        trainer, model = prepare_run(name, max_epochs=2, num_sanity_val_steps=2)
        trainer.fit(model, datamodule)

    datamodule = create_datamodule(data)
    early_loader = datamodule.val_dataloader()  # Before the process group exists.
    fit_model("21", datamodule)
    if options.get("strategy") == "ddp_spawn":
        return
    streaming = {"a": DropSevenths()}
    fit_model("1", create_datamodule(data, val="1"))
    fit_model("one each", create_datamodule(data, eval_batch_size=1))
    fit_model("two loaders", create_datamodule(data, datamodule_class=TwoLoaders, eval_transforms=streaming))
    fit_model("streaming", create_datamodule(data, train_transforms=streaming, eval_transforms=streaming))
    fit_model("skip", create_datamodule(data, "bad", "bad", train_transforms=None, fields="number", on_error="skip"))
    fit_model("poisson", create_datamodule(data, sampling="poisson", seed=1))
    for name, source in {"test": create_datamodule(data), "direct": create_datamodule(data).test_dataloader()}.items():
        trainer, model = prepare_run(name)
        trainer.test(model, source, verbose=False)
    trainer, model = prepare_run("stopped", max_steps=2)
    trainer.fit(model, create_datamodule(data))
    trainer.save_checkpoint(results / "stopped.ckpt")
    resume_training(data, results, data / "stopped.ckpt", namespace, **options)
    try:
        trainer, model = prepare_run("early")
        trainer.validate(model, early_loader, verbose=False)
    except ConfigError as error:
        (results / "error.txt").write_text(str(error))
    if namespace is pl:
        validate_slot_model(data, results, **options)
    for mesh_shape in [(1, 2), (2, 1)] if options else [(1, 1)]:
        run_model_parallel(data, results, namespace, mesh_shape, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    assert "lightning" not in sys.modules
    data, results, namespace, strategy, device_count, node_count = sys.argv[1:]
    options = {"strategy": strategy, "devices": int(device_count), "num_nodes": int(node_count)}
    run_scenarios(Path(data), Path(results), importlib.import_module(namespace), **options)
