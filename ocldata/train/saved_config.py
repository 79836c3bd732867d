"""Evaluate a run with the config that it saved."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import fsspec
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict
from yaml import YAMLError

from ocldata.config.hydra_adapter import resolve_string
from ocldata.config.registry import restore_schemas
from ocldata.errors import ConfigError
from ocldata.io.locations import is_http
from ocldata.io.redaction import redact_location

_CHECKPOINT_SUFFIX = re.compile(r"(/logs/version_\d+)?/checkpoints/[^/]+$")
_INVOCATION_KEYS = ("mode", "load_checkpoint", "load_weights", "hydra")


def apply_saved_config(config: DictConfig, overrides: Sequence[Override], chosen_groups: Collection[str]) -> None:
    """If `overrides` evaluate a checkpoint and choose no dataset, put the config of its run into `config`.

    Args:
        config: The merged defaults, to which `overrides` are not yet applied.
        overrides: The overrides of values.
        chosen_groups: The config groups that the command line chooses. They replace the saved nodes.
    """
    values = {override.key_or_group: override.value() for override in overrides}
    mode, checkpoint = (values.get(key, config.get(key)) for key in ("mode", "load_checkpoint"))
    is_dataset_given = {"dataset", "experiment"} & {*chosen_groups, *values} or "dataset._target_" in values
    if mode == "fit" or not checkpoint or is_dataset_given:
        return
    saved = _read_saved_config(str(resolve_string(str(checkpoint), config)))
    if "model._target_" in values and values["model._target_"] != OmegaConf.select(saved, "model._target_"):
        saved.pop("model")
    if OmegaConf.is_dict(saved.get("trainer")):
        saved.trainer.pop("default_root_dir", None)  # The evaluation gets a directory of its own.
    unresolved: Any = OmegaConf.to_container(saved)
    preprocessing: Any = OmegaConf.to_container(config.dataset) if config.get("dataset") else {}
    unresolved["dataset"] = restore_schemas(unresolved["dataset"] | preprocessing)
    with open_dict(config):
        for key, value in unresolved.items():
            if key not in (*_INVOCATION_KEYS, *chosen_groups):
                config.pop(key, None)
                config[key] = value


def _read_saved_config(checkpoint: str) -> Any:
    location = checkpoint if "://" in checkpoint else str(Path(checkpoint).expanduser().absolute())
    directory = _CHECKPOINT_SUFFIX.sub("", location.rstrip("/"))
    prefix = f"load_checkpoint: {redact_location(checkpoint)}"
    if "://" not in location and not Path(location).exists():
        raise ConfigError(f"{prefix} does not exist.")
    try:
        if not is_http(location):  # A config names code to run, so it is not taken from a web server.
            filesystem, path = fsspec.url_to_fs(directory)
            saved = OmegaConf.create(filesystem.read_text(f"{path}/.hydra/config.yaml", "utf-8"))
            if isinstance(saved, DictConfig) and OmegaConf.is_dict(saved.get("dataset")):
                return saved
    except FileNotFoundError, NotADirectoryError:
        pass
    except (ValueError, YAMLError) as error:
        raise ConfigError(f"{prefix}: cannot read its .hydra/config.yaml: {error}") from None
    raise ConfigError(f"{prefix} is not in a run directory with a config. Add +dataset=NAME and the model's config.")
