"""One run: build the datamodule, the model and the Trainer, and fit, validate, test or predict."""

import atexit
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf

from ocldata.config.datamodules import get_root_seed, make_checked_datamodule
from ocldata.config.objects import build_node
from ocldata.config.prepared import add_prepare_hint
from ocldata.datasets.lightning import adapter
from ocldata.datasets.lightning.namespaces import NAMESPACES, get_namespace
from ocldata.errors import ConfigError, DataError, OcldataError, exit_on_user_error, is_traceback_requested
from ocldata.io.redaction import redact_location, redact_urls
from ocldata.train import demo
from ocldata.train.checkpoints import (
    LastCheckpoint,
    OptimizerConfigCheck,
    choose_start_checkpoint,
    download_http_checkpoint,
    locate_checkpoint,
)
from ocldata.train.interrupts import EXIT_CODE, InterruptHandler, install_sigint_handler
from ocldata.train.predictions import PredictionWriter
from ocldata.train.run_directory import compute_config_digests, find_last_checkpoint
from ocldata.train.summary import Summary, print_status
from ocldata.train.trainer import build_trainer
from ocldata.train.weights import WeightLoader

DEFAULT_LIMITS = {"max_steps": 1000, "max_epochs": 10}


def execute_run(config: DictConfig, required_splits: list[str], run_directory: str, resume_command: str) -> None:
    pl.seed_everything(get_root_seed(config) or 0, verbose=False)
    datamodule = make_checked_datamodule(config.dataset, required_splits=required_splits)
    model = build_node(config.get("model"), "model")
    namespace = get_namespace(model)
    if not isinstance(model, namespace.LightningModule):
        raise ConfigError(f"model._target_ must name a LightningModule, not {type(model).__name__}.")
    if not isinstance(datamodule, namespace.LightningDataModule):
        raise ConfigError(
            f"dataset._target_ must build a LightningDataModule of {namespace.__name__}, the model's namespace, "
            f"not {type(datamodule).__name__}."
        )
    _silence_lightning()
    mode, is_demo = config.mode, demo.is_demo(config)
    summary = Summary(f"Finished the demo, on generated scenes. {demo.REAL_DATA_HINT}" if is_demo else "Finished.")
    interrupt_handler = InterruptHandler(LastCheckpoint(), resume_command)
    checkpoint, weight_loader = _choose_start(config, run_directory)
    prediction_writer = PredictionWriter() if mode == "predict" else None
    callbacks = [weight_loader, prediction_writer, summary, OptimizerConfigCheck(compute_config_digests(config))]
    if weight_loader:
        weight_loader.load_if_complete(model)
    trainer = build_trainer(
        config,
        namespace,
        run_directory,
        default_limits=demo.LIMITS if is_demo else DEFAULT_LIMITS,
        enable_validation=mode != "fit" or _can_validate(model, datamodule),
        callbacks=list(filter(None, callbacks)),
        checkpoint_callbacks=[interrupt_handler.last_checkpoint, interrupt_handler],
    )
    if trainer.is_global_zero:
        print_status(f"Running {mode} on {trainer.strategy.root_device.type}, in {redact_location(run_directory)}")
        if checkpoint:
            print_status(f"Starting from {redact_location(checkpoint)}")
        elif weight_loader:
            print_status(f"Starting from the weights of {redact_location(weight_loader.location)}")
        elif mode != "fit":
            print_status("There is no load_checkpoint, so this evaluates the model as it was built: untrained.")
    unresolved = OmegaConf.to_container(config)
    with download_http_checkpoint(checkpoint) as path:
        run = _Run(trainer, datamodule, unresolved, mode, checkpoint, path, summary, interrupt_handler)
        if adapter.has_spawning_launcher(trainer):
            _spawn_ranks(run, model)
        else:
            run.execute_rank(model)


def _choose_start(config: DictConfig, run_directory: str) -> tuple[str | None, WeightLoader | None]:
    """A training run that has its own checkpoint resumes from it, also if it was started with `load_weights`."""
    checkpoint = choose_start_checkpoint(config.load_checkpoint, run_directory, config.mode)
    if config.get("load_weights") is None:
        return checkpoint, None
    if checkpoint and config.mode == "fit" and checkpoint == find_last_checkpoint(run_directory):
        return checkpoint, None
    if config.load_checkpoint is not None:
        raise ConfigError("Give either load_checkpoint, which resumes a run, or load_weights, which starts a new one.")
    return None, WeightLoader(str(locate_checkpoint(config.load_weights, "load_weights")))


@dataclass
class _Run:
    """The state that each rank needs. It is pickled for spawned ranks."""

    trainer: pl.Trainer
    datamodule: Any
    unresolved_config: Any
    mode: str
    checkpoint: str | None
    checkpoint_path: str | None
    summary: Summary
    interrupt_handler: InterruptHandler

    def execute_rank(self, model: pl.LightningModule) -> None:
        trainer, is_fit = self.trainer, self.mode == "fit"
        environment = getattr(trainer.strategy, "cluster_environment", None)
        is_launched_externally = environment is not None and environment.creates_processes_externally
        try:
            with (
                self.interrupt_handler.handle_interrupts(trainer) if is_fit else nullcontext(),
                add_prepare_hint(DictConfig(self.unresolved_config).dataset),
                _translate_lightning_errors(self.checkpoint),
            ):
                options = {"fit": {}, "predict": {"return_predictions": False}}.get(self.mode, {"verbose": False})
                getattr(trainer, self.mode)(
                    model, datamodule=self.datamodule, ckpt_path=self.checkpoint_path, **options
                )
                if is_fit and trainer.enable_validation and self.summary.validated_step != trainer.global_step:
                    trainer.validate(model, datamodule=self.datamodule, verbose=False)
            if trainer.is_global_zero:
                self.summary.print_report(trainer, self.mode, self.interrupt_handler.last_checkpoint.path)
        finally:
            if hasattr(self.datamodule, "close"):
                self.datamodule.close()
        if is_launched_externally:  # These processes also run the next job of a sweep, in the same process group.
            atexit.register(_destroy_process_group)
        else:
            _destroy_process_group()

    def execute_spawned_rank(self, model: pl.LightningModule) -> None:
        adapter.disable_launcher(self.trainer)
        _silence_lightning()
        with exit_on_user_error():
            self.execute_rank(model)


def _spawn_ranks(run: _Run, model: pl.LightningModule) -> None:
    """Spawn once for the whole run. Lightning would spawn for each Trainer call, and discard the callbacks' state."""

    def forward_signal() -> None:
        if not adapter.signal_spawned_ranks(run.trainer, signal.SIGINT):
            raise KeyboardInterrupt

    try:
        with install_sigint_handler(forward_signal):
            adapter.spawn_ranks(run.trainer, run.execute_spawned_rank, model)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.signal_name not in (None, "SIGINT"):
            raise
        sys.exit(EXIT_CODE if error.signal_name else error.exit_code)  # The rank has printed the cause.


def _destroy_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _can_validate(model: pl.LightningModule, datamodule: Any) -> bool:
    is_overridden = get_namespace(model).utilities.model_helpers.is_overridden
    if isinstance(splits := getattr(datamodule, "splits", None), Mapping):
        return is_overridden("validation_step", model) and splits.get("val") is not None
    return is_overridden("validation_step", model) and is_overridden("val_dataloader", datamodule)


def _silence_lightning() -> None:
    """Suppress its banners, which every rank prints, and warnings that do not apply to ocldata's loaders."""
    for name in (*NAMESPACES, "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*is smaller than the logging interval")
    warnings.filterwarnings("ignore", message="predict returned None")  # A rank without samples.
    warnings.filterwarnings("ignore", message=".*LeafSpec.* is deprecated")  # In Lightning's own code.
    warnings.filterwarnings("ignore", message=r".*add the following callbacks: \['Timer'\]")  # Limits may change.


@contextmanager
def _translate_lightning_errors(checkpoint: str | None) -> Iterator[None]:
    """Convert Lightning's configuration errors, and a checkpoint that cannot be loaded, to short errors."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OcldataError) or is_traceback_requested():
            raise
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        reason = "\n".join(line[:200] for line in redact_urls(str(error)).splitlines()[:3])
        if checkpoint and (phase := adapter.find_restore_phase(error)):
            if isinstance(error, FileNotFoundError):
                reason = "it does not exist, or cannot be reached."
            elif isinstance(error, IsADirectoryError):
                reason = "it is sharded. Give the trainer.strategy that saved it."
            elif phase == "read":
                reason = f"it is corrupt, is not Lightning's, or holds more than weights ({type(error).__name__})."
            raise DataError(f"Cannot load the checkpoint {redact_location(checkpoint)}: {reason}") from error
        is_from_lightning = frames[-1].f_globals.get("__name__", "").startswith(NAMESPACES)
        if (isinstance(error, ValueError) and is_from_lightning) or type(error).__name__ == "MisconfigurationException":
            raise ConfigError(reason) from error
        raise
