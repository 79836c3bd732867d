"""Compose the root config."""

import copy
import os
import re
from collections.abc import Callable
from typing import Any

from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ocldata.config.contents import provide_config_preview
from ocldata.config.credentials import hide_config_secrets
from ocldata.config.hydra_adapter import ConfigLoader
from ocldata.config.overrides import GROUPS, PREPROCESSING, allow_target_arguments, normalize_override
from ocldata.config.registry import SCHEMA_PREFIX
from ocldata.config.search_path import create_search_path
from ocldata.errors import ConfigError, format_suggestion
from ocldata.io.redaction import redact_urls

ROOT_KEYS = ("dataset", "model", "trainer", "seed", "load_checkpoint", "load_weights", "mode", "prepare_name", "hydra")


class Composer(ConfigLoader):
    """Hydra's loader with short errors. It has no global state, so it works inside any running Hydra app."""

    def __init__(self, config_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(create_search_path(config_dir))

    def list_choices(self, group: str) -> list[str]:
        """The configs of a group and of the groups within it, without the schemas and the `_partial` files."""
        names = [name for name in self.get_group_options(group) if not name.startswith((SCHEMA_PREFIX, "_"))]
        subgroups = self.list_groups(group)
        return names + [f"{child}/{name}" for child in subgroups for name in self.list_choices(f"{group}/{child}")]

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        lines = [normalize_override(line) for line in overrides]

        def compose(selected: list[str]) -> DictConfig:
            # A copy, because a preview runs within another composition, and a loader holds the overrides of one.
            return ConfigLoader.load_configuration(copy.copy(self), config_name, selected, run_mode, *args, **kwargs)

        try:
            with provide_config_preview(compose, lines):
                config = compose(lines)
        except MissingConfigException as error:
            raise ConfigError(self._format_unknown_choice(error)) from None
        except (HydraException, ValueError, TypeError, AttributeError) as error:
            if not str(error).startswith(f"Could not override '{PREPROCESSING}'. No match"):
                raise ConfigError(redact_urls(_summarize_error(error))) from None
            # The dataset has no preprocessing to replace.
            lines = [f"+{line}" if line.startswith(f"{PREPROCESSING}=") else line for line in lines]
            return Composer.load_configuration(self, config_name, lines, run_mode, *args, **kwargs)
        hide_config_secrets(config)
        if run_mode == RunMode.RUN:
            _check_root_keys(config)
        return config

    def require_dataset(self, config: DictConfig) -> None:
        if not config.get("dataset"):
            if name := OmegaConf.select(config, "hydra.runtime.choices.dataset"):
                raise ConfigError(f"The dataset config '{name}' is empty, or its `# @package` line puts it elsewhere.")
            choices = ", ".join(self.list_choices("dataset"))
            raise ConfigError(f"No dataset was given. Add +dataset=NAME, one of: {choices}.")

    def prepare_overrides(self, config: DictConfig, overrides: list[Override]) -> None:
        allow_target_arguments(config, overrides)

    def filter_defaults(
        self, defaults: list[ResultDefault], load_default: Callable[[ResultDefault], Any], overrides: list[Override]
    ) -> list[ResultDefault]:
        """Omit the default model when `model._target_` is set elsewhere: its arguments are for another class."""
        default_model = [default for default in defaults if default.config_path == "model/slot_attention"]
        candidates = [default for default in defaults if default_model and default.package in (None, "", "model")]
        targets = {_get_model_target(load_default(default)) for default in candidates}  # Loading copies a config.
        for override in overrides:
            if override.key_or_group in ("model", "model._target_"):
                patch = OmegaConf.create()
                OmegaConf.update(patch, override.key_or_group, override.value())
                targets.add(_get_model_target(patch))
        is_replaced = len(targets - {None}) > 1
        return [default for default in defaults if not (is_replaced and default in default_model)]

    def _format_unknown_choice(self, error: MissingConfigException) -> str:
        path = str(error.missing_cfg_file)
        group, slash, name = path.partition("/")
        if not (slash and (choices := self.list_choices(group))):
            return f"There is no config '{path}'."
        if name.startswith(SCHEMA_PREFIX):
            choices = self.get_group_options(group)
        return f"There is no {group} config '{name}'. {format_suggestion(name, choices)}"


def _get_model_target(config: Any) -> Any:
    return OmegaConf.select(config, "model._target_", throw_on_resolution_failure=False)


def _summarize_error(error: BaseException) -> str:
    """Hydra's text without its advice and links, and with the key and the cause where OmegaConf knows them."""
    cause = error.__cause__ or error.__context__
    if re.match(r"Multiple values for dataset|\S*dataset appears more than once", str(error)):
        return "The dataset is chosen twice. To let the command line replace it, write `override /dataset: NAME`."
    if isinstance(error, ConfigError) or not isinstance(cause, OmegaConfBaseException):
        return "\n".join(line for line in str(error).splitlines() if not line.startswith(("See http", "To append")))
    reason = str(cause).splitlines()[0]
    parent: Any = cause.parent_node if isinstance(cause.parent_node, DictConfig) else None
    if isinstance(cause, ConfigKeyError | ConfigAttributeError):
        names = parent or getattr(cause.object_type, "__dataclass_fields__", ())
        reason = f"there is no such key. {format_suggestion(cause.key, names) if names else ''}".strip()
    file_prefix = re.match(r"In '[^']*': ", str(error))
    return f"{file_prefix[0] if file_prefix else ''}{cause.full_key or cause.key}: {reason}"


def _check_root_keys(config: DictConfig) -> None:
    """Accept a user-defined root key only if an interpolation reads it. Otherwise it would be silently ignored."""
    for key in sorted(config.keys() - set(ROOT_KEYS), key=str):
        if not re.search(rf"\$\{{(oc\.\w+:)?\s*\.*{re.escape(str(key))}\b", str(OmegaConf.to_container(config))):
            suggestion = format_suggestion(key, {*ROOT_KEYS, *GROUPS, "preprocessing"})
            raise ConfigError(f"There is no key '{key!s}'. {suggestion}")
