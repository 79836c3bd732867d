"""A run directory belongs to one config. It is saved there, and a rerun with another config is refused."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ocldata.config.datamodules import get_root_seed
from ocldata.errors import ConfigError
from ocldata.io.redaction import redact_location

LAST_CHECKPOINT = "checkpoints/last.ckpt"

_MUTABLE_KEY = re.compile(
    r"""trainer\.(
        (max|min)_\w+ | limit_\w+_batches | val_check_interval | check_val_every_n_epoch | num_sanity_val_steps
        | accelerator | devices | num_nodes | strategy
        | _target_ | default_root_dir | callbacks | logger | log_every_n_steps | profiler | enable_\w+
    )
    | dataset(\.datasets\.[^.]+)*\.(num_workers | executor | download_lanes | cache | on_error | eval_batch_size)""",
    re.VERBOSE,
)
"""Limits, devices, workers and reporting: the keys that may change between the runs in one directory."""

# These are compared unresolved: data may move with an environment variable, and these resolvers vary between runs.
_DATA_LOCATION_KEY = re.compile(
    r"dataset(\..*(_shards|_files)|(\.datasets\.[^.]+)*\.(root|\w+_directory|joins\.\d+\.path))(\.\d+)?"
)
_VOLATILE_RESOLVER = re.compile(r"\$\{(now:|hydra:|ocldata\.)")


def get_run_directory(config: DictConfig) -> str:
    """Return `trainer.default_root_dir`, with a subdirectory for each job of a sweep, or Hydra's output directory."""
    hydra_config = HydraConfig.get()
    output_directory = hydra_config.runtime.output_dir
    directory = str(OmegaConf.select(config, "trainer.default_root_dir") or output_directory).rstrip("/")
    if "://" not in directory:
        directory = str(Path(directory).expanduser().absolute())
    if hydra_config.mode == RunMode.MULTIRUN and not Path(directory).is_relative_to(output_directory):
        return f"{directory}/{hydra_config.sweep.subdir}"
    return directory


def find_last_checkpoint(directory: str) -> str | None:
    """A sharded checkpoint is at `.previous` if its process was killed between the two renames that replace it."""
    filesystem, path = fsspec.url_to_fs(directory)
    names = (LAST_CHECKPOINT, f"{LAST_CHECKPOINT}.previous")
    return next((f"{directory}/{name}" for name in names if filesystem.exists(f"{path}/{name}")), None)


def claim_run_directories(config: DictConfig, directories: set[str], save: bool) -> None:
    """Refuse a directory with another config's checkpoint. Otherwise, if `save`, save `config` in each."""
    for directory in directories:
        if "::" in directory.rpartition("://")[2]:  # fsspec would write to the path before it.
            raise ConfigError(
                f"The run directory {redact_location(directory)} contains '::', which Lightning reads as a chain of "
                "URLs. Set hydra.run.dir to a path without it."
            )
    digests = compute_config_digests(config)
    saved_digests = {directory: _read_digests(directory) for directory in directories}
    # An earlier version may not have had these keys.
    default_digests = {key: digests[key] for key, _, is_default in _iterate_values(config) if is_default}
    for directory, saved in saved_digests.items():
        expected = {key: digest for key, digest in saved.items() if key != "load_weights" or config.mode == "fit"}
        if saved and (changed_keys := format_changed_keys(default_digests | expected, digests)):
            raise ConfigError(
                f"{redact_location(directory)} has the checkpoint of a run with another config. "
                f"Changed: {changed_keys}.\nRestore the values in its .hydra/config.yaml, or choose another directory. "
                "Limits, devices and workers may change. load_weights starts a new run from this one's weights."
            )
    for directory, saved in saved_digests.items():
        if save and (config.mode == "fit" or not saved):  # An evaluation keeps the record of the training.
            _save_config(config, digests, directory)


def compute_config_digests(config: DictConfig) -> dict[str, str]:
    """Map each immutable key to a digest of its resolved value, which may be a secret from the environment."""
    values = {key: value for key, value, _ in _iterate_values(config)} | {"seed": get_root_seed(config) or 0}
    if config.get("mode") == "fit" and config.get("load_weights") is not None:
        values["load_weights"] = redact_location(str(config.load_weights))
    return {key: hashlib.sha256(ascii(value).encode()).hexdigest()[:16] for key, value in values.items()}


def format_changed_keys(saved: Mapping[str, str], current: Mapping[str, str]) -> str:
    keys = sorted(key for key in {*saved, *current} if saved.get(key) != current.get(key))
    return ", ".join(keys[:12]) + (f" and {len(keys) - 12} more" if len(keys) > 12 else "")


def _iterate_values(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Yield the dotted key of each immutable leaf, its value, and whether that is the default of its schema."""
    children: Any = OmegaConf.to_container(node)
    schema_fields = getattr(OmegaConf.get_type(node), "__dataclass_fields__", {})
    for name, value in children.items() if isinstance(children, dict) else enumerate(children):
        key = f"{prefix}{name}"
        if _MUTABLE_KEY.fullmatch(key) or key.partition(".")[0] not in ("dataset", "model", "trainer"):
            continue
        resolved = value
        if isinstance(value, str) and (_DATA_LOCATION_KEY.fullmatch(key) or _VOLATILE_RESOLVER.search(value)):
            resolved = re.sub(r"(?<=ocldata\.hidden:)\d+", "", value)
        else:
            with suppress(OmegaConfBaseException):  # Building the config reports it.
                resolved = node[name]
        if OmegaConf.is_config(resolved):
            yield from _iterate_values(resolved, f"{key}.")
        else:
            resolved = resolved if isinstance(resolved, str | int | float) else value  # An object has no stable repr.
            is_default = name in schema_fields and schema_fields[name].default == resolved
            yield key, redact_location(resolved) if isinstance(resolved, str) else resolved, is_default


def _read_digests(directory: str) -> dict[str, str]:
    """Return the digests of the config that wrote the directory's checkpoint: none if either is missing."""
    filesystem, path = fsspec.url_to_fs(f"{directory}/.hydra")
    if not find_last_checkpoint(directory) or not filesystem.exists(f"{path}/config.yaml"):
        return {}
    try:
        if filesystem.exists(f"{path}/digests.json"):
            return json.loads(filesystem.cat_file(f"{path}/digests.json"))
        saved = OmegaConf.create(filesystem.read_text(f"{path}/config.yaml", "utf-8"))
        return compute_config_digests(DictConfig(saved))
    except (ValueError, YAMLError) as error:
        raise ConfigError(f"Cannot read the config saved in {redact_location(directory)}/.hydra: {error}") from None


def _save_config(config: DictConfig, digests: Mapping[str, str], directory: str) -> None:
    filesystem, path = fsspec.url_to_fs(f"{directory}/.hydra")
    filesystem.makedirs(path, exist_ok=True)
    files = {
        "digests.json": json.dumps(digests, indent=0),
        "config.yaml": OmegaConf.to_yaml(config),
        "hydra.yaml": OmegaConf.to_yaml(HydraConfig.instance().cfg),
        "overrides.yaml": OmegaConf.to_yaml(HydraConfig.get().overrides.task),
    }
    for name, text in files.items():  # Atomically: other ranks may be reading.
        filesystem.pipe_file(f"{path}/{name}.partial", text.encode())
        filesystem.mv(f"{path}/{name}.partial", f"{path}/{name}")
