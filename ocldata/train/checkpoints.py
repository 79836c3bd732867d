"""Keep `last.ckpt` up to date, and choose and check the checkpoint that a run starts from."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import Callback, get_base_class
from ocldata.errors import ConfigError, MissingDataError
from ocldata.io.locations import is_http
from ocldata.io.remote_file import RemoteFile
from ocldata.train.paths import commit_partial, remove_path
from ocldata.train.run_directory import LAST_CHECKPOINT, find_last_checkpoint, format_changed_keys

_MINIMUM_INTERVAL_SECONDS = 30
_MAXIMUM_TIME_FRACTION = 0.02
_STEPS_BETWEEN_CHECKS = 10  # Ranks must agree on when to save, and the broadcast synchronizes the GPU.


class LastCheckpoint(get_base_class("callbacks.Checkpoint")):  # type: ignore[misc]
    """Saves every 30 seconds, or less often if saving would take over 2% of the time, and at the end of training."""

    def __init__(self) -> None:
        self.path: str | None = None
        self._next_save_time = 0.0
        self._previous_step = self._saved_step = 0

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._previous_step = self._saved_step = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        # While gradients accumulate, global_step is constant, and a checkpoint would lose them.
        step, previous_step = trainer.global_step, self._previous_step
        self._previous_step = step
        is_check_step = step // _STEPS_BETWEEN_CHECKS > previous_step // _STEPS_BETWEEN_CHECKS
        is_due = is_check_step and trainer.strategy.broadcast(time.monotonic() >= self._next_save_time)
        if is_due or step == trainer.max_steps:
            self.save_checkpoint(trainer)

    def on_train_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.save_checkpoint(trainer)

    def save_checkpoint(self, trainer: pl.Trainer) -> None:
        """Save unless this step is already saved. Every rank must call it."""
        if trainer.global_step == self._saved_step:
            return
        start = time.monotonic()
        self.path = trainer.strategy.broadcast(f"{trainer.default_root_dir}/{LAST_CHECKPOINT}")
        filesystem, path = fsspec.url_to_fs(self.path)
        if trainer.is_global_zero:
            remove_path(filesystem, f"{path}.partial")  # A killed run may have left the shards of more ranks.
        trainer.strategy.barrier()
        # Lightning moves a file in from the temporary directory, which is not atomic across file systems.
        trainer.save_checkpoint(f"{self.path}.partial")
        if trainer.is_global_zero:
            commit_partial(filesystem, path)
        trainer.strategy.barrier()
        end = time.monotonic()
        self._next_save_time = end + max(_MINIMUM_INTERVAL_SECONDS, (end - start) / _MAXIMUM_TIME_FRACTION)
        self._saved_step = trainer.global_step


class OptimizerConfigCheck(Callback):
    """Refuses to resume if a changed `model` key alters an optimizer or a scheduler: the checkpoint would undo that."""

    def __init__(self, config_digests: Mapping[str, str]) -> None:
        self._model_digests = {key: digest for key, digest in config_digests.items() if key.startswith("model.")}
        self._initial_settings = ""
        self._saved: Mapping[str, Any] | None = None

    def on_fit_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        """The optimizers exist here, and their state is not yet restored."""
        states = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        states += [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
        numbers = [{name: value for name, value in state.items() if _is_numeric(value)} for state in states]
        self._initial_settings = repr(numbers)

    def on_save_checkpoint(self, trainer: pl.Trainer, model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["ocldata_config"] = {"model": self._model_digests, "optimizers": self._initial_settings}

    def on_load_checkpoint(self, trainer: pl.Trainer, model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("ocldata_config")

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        changed_keys = self._saved and format_changed_keys(self._saved["model"], self._model_digests)
        if self._saved and changed_keys and self._saved["optimizers"] != self._initial_settings:
            raise ConfigError(
                "Resuming restores the checkpoint's learning rate and other optimizer settings, but the config "
                f"gives different ones. Restore the values of: {changed_keys}. To start a new run from the "
                "checkpoint's weights, give load_weights instead of load_checkpoint."
            )


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)


def choose_start_checkpoint(requested: Any, run_directory: str, mode: str) -> str | None:
    """Return `load_checkpoint`, or else the run directory's last checkpoint. A restarted job prefers the latter."""
    is_restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
    if (requested is None or (is_restarted and mode == "fit")) and (last := find_last_checkpoint(run_directory)):
        return last
    return locate_checkpoint(requested, "load_checkpoint")


def locate_checkpoint(requested: Any, key: str) -> str | None:
    """Return the checkpoint that the value `requested` of the config key `key` names, directly or by its run."""
    if requested is None:
        return None
    if requested == "":  # For example from an unset shell variable.
        raise MissingDataError(f"{key} is empty. Give a checkpoint or a run directory.")
    if "://" in (url := str(requested)):
        return url if is_http(url) or url.endswith(".ckpt") else find_last_checkpoint(url.rstrip("/")) or url
    path = Path(str(requested)).expanduser().absolute()  # Lightning takes any name that starts with "http" for a URL.
    if path.is_dir() and path.suffix != ".ckpt" and not (path / "meta.pt").exists():  # Not a sharded checkpoint.
        path = Path(find_last_checkpoint(str(path)) or path / LAST_CHECKPOINT)
    if not path.exists():
        raise MissingDataError(f"{key}: {path} does not exist.")
    return str(path)


@contextmanager
def download_http_checkpoint(checkpoint: str | None) -> Iterator[str | None]:
    """Lightning passes an HTTP URL to torch.hub, which prints it and reuses any earlier file of the same name."""
    if checkpoint is None or not is_http(checkpoint):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as directory:
        with RemoteFile(checkpoint) as remote, Path(directory, "downloaded.ckpt").open("wb") as file:
            shutil.copyfileobj(remote, file)
        yield f"{directory}/downloaded.ckpt"
