"""Build the Trainer of a run, in the Lightning namespace of its model."""

import copy
import inspect
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf
lazy import pytorch_lightning as pl

from ocldata.config.datamodules import get_root_seed
from ocldata.config.hydra_adapter import escape_interpolations, replace_strings
from ocldata.config.objects import add_error_context, import_target, resolve_call
from ocldata.config.registry import get_target
from ocldata.config.signatures import check_arguments
from ocldata.datasets.lightning.namespaces import Callback
from ocldata.errors import ConfigError
from ocldata.train.seeds import SeedEachBatch

_LIMIT_NAMES = ("max_steps", "max_epochs", "max_time")


class _ValidateAtLastStep(Callback):
    """Lightning validates within an epoch on `should_stop`, but not at `max_steps`.

    Callbacks that monitor a metric see only the validations within `fit`.
    """

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True


def build_trainer(
    config: DictConfig,
    namespace: ModuleType,
    run_directory: str,
    *,
    default_limits: Mapping[str, Any],
    enable_validation: bool,
    callbacks: list[Callback],
    checkpoint_callbacks: list[Callback],
) -> pl.Trainer:
    """Build `config.trainer` with `callbacks` added, and with `checkpoint_callbacks` if checkpointing is enabled."""
    config = copy.deepcopy(config)
    replace_strings(config, lambda text: _translate_namespace(text, namespace.__name__))
    _set_logger_directories(OmegaConf.select(config, "trainer.logger"), run_directory)
    target, arguments = resolve_call(config.trainer, "trainer")
    callbacks = [
        SeedEachBatch(get_root_seed(config) or 0),
        *_list_instances(arguments.pop("callbacks", None), namespace.Callback, "callbacks"),
        *callbacks,
        _ValidateAtLastStep(),
    ]
    if not isinstance(arguments.get("logger"), bool | None):
        arguments["logger"] = _list_instances(arguments["logger"], namespace.loggers.Logger, "logger")
    arguments = {name: value for name, value in arguments.items() if value is not None or name not in _LIMIT_NAMES}
    check_arguments(target, arguments, "trainer")
    if not any(name in arguments for name in _LIMIT_NAMES):
        for name in ("min_steps", "min_epochs"):
            if arguments.get(name):
                raise ConfigError(f"trainer.{name} also needs trainer.max_steps, max_epochs or max_time.")
        arguments |= default_limits
    arguments.setdefault("max_epochs", -1)  # Lightning's default would end a run of many short epochs early.
    if not enable_validation:
        arguments["limit_val_batches"] = 0
    arguments["default_root_dir"] = run_directory

    if arguments.get("barebones"):
        arguments["log_every_n_steps"] = 0
    else:
        if arguments.get("logger") in (None, True):
            arguments["logger"] = namespace.loggers.CSVLogger(run_directory, name="logs")
        if arguments.get("enable_checkpointing") is not False and not arguments.get("fast_dev_run"):
            callbacks += checkpoint_callbacks
        has_progress_bar = any(isinstance(callback, namespace.callbacks.ProgressBar) for callback in callbacks)
        if arguments.get("enable_progress_bar") is not False and not has_progress_bar:
            callbacks.append(namespace.callbacks.TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 25))
    with add_error_context("trainer"):
        return target(**arguments, callbacks=callbacks)


def _translate_namespace(text: str, namespace_name: str) -> str:
    """Move the dotted name of a Lightning class to the given namespace."""
    fabric_name = "lightning.fabric" if namespace_name == "lightning.pytorch" else "lightning_fabric"
    text = re.sub(r"^lightning[._]fabric(?=\.)", fabric_name, text)
    return re.sub(r"^(pytorch_lightning|lightning\.pytorch)(?=\.)|^lightning(?=\.Trainer$)", namespace_name, text)


def _set_logger_directories(node: Any, run_directory: str) -> None:
    """Let each logger under `node` that requires a `save_dir` and has none write to `run_directory/logs`."""
    if target := get_target(node):
        parameters = inspect.signature(import_target(target, "trainer.logger._target_")).parameters
        is_required = "save_dir" in parameters and parameters["save_dir"].default is inspect.Parameter.empty
        if is_required and "save_dir" not in node and "_args_" not in node:
            OmegaConf.update(node, "save_dir", escape_interpolations(run_directory), force_add=True)
            if "name" in parameters and "name" not in node:
                OmegaConf.update(node, "name", "logs", force_add=True)
    elif OmegaConf.is_config(node):
        for child in node.values() if OmegaConf.is_dict(node) else node:
            _set_logger_directories(child, run_directory)


def _list_instances(value: Any, base_class: type, key: str) -> list[Any]:
    """Convert one object, a list or a mapping from names to objects to a list without `null` entries."""
    entries = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    instances = list(filter(None, entries))
    for instance in instances:
        if not isinstance(instance, base_class):
            expected = f"a _target_ that names a {base_class.__module__}.{base_class.__name__}"
            raise ConfigError(f"trainer.{key}: expected {expected}, not {type(instance).__name__}.")
    return instances
