"""The demo trains `SlotMixture`, unless the user's config or checkpoint is for another model."""

from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ocldata.config.search_path import SHIPPED_CONFIG_DIRECTORY
from ocldata.errors import DataError
from ocldata.train.run_directory import find_last_checkpoint
lazy from ocldata.train.checkpoints import locate_checkpoint
lazy from ocldata.train.weights import WeightLoader

_DEFAULT_MODEL, _DEMO_MODEL = "slot_attention", "slot_mixture"


def list_model_overrides(config: DictConfig, overrides: Sequence[str]) -> list[str]:
    """Return the override that selects the demo's model, if it applies to `config`, which `overrides` composed."""
    keys = (line.lstrip("+~").partition("=")[0].partition(".") for line in overrides)
    overridden = {name for group, _, name in keys if group == "model"}
    default = OmegaConf.load(SHIPPED_CONFIG_DIRECTORY / f"model/{_DEFAULT_MODEL}.yaml")
    demo = OmegaConf.load(SHIPPED_CONFIG_DIRECTORY / f"model/{_DEMO_MODEL}.yaml")
    is_model_chosen = (
        not overridden <= {*demo} - {"_target_"}
        or not isinstance(model := config.get("model"), DictConfig)
        or _omit_keys(model, overridden) != _omit_keys(default, overridden)  # One of the user's files changed it.
        or _has_default_model_checkpoint(config)
    )
    return [] if is_model_chosen else [f"model={_DEMO_MODEL}"]


def _omit_keys(node: Any, keys: set[str]) -> dict[str, Any]:
    unresolved: Any = OmegaConf.to_container(node)
    return {key: value for key, value in unresolved.items() if key not in keys}


def _has_default_model_checkpoint(config: DictConfig) -> bool:
    """Whether the run starts from weights of `SlotAttentionAutoencoder`. A checkpoint may have no config beside it."""
    directory = OmegaConf.select(config, "trainer.default_root_dir") or config.hydra.run.dir
    requested = config.load_checkpoint or config.load_weights or find_last_checkpoint(str(directory))
    try:
        return bool(requested) and "attention.mean" in WeightLoader(str(locate_checkpoint(requested, ""))).read_state()
    except DataError:  # The run reports it.
        return False
