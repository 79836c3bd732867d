"""Every private name of Hydra and OmegaConf that ocldata uses. tests/config/test_hydra_adapter.py is the contract."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.utils import create_config_search_path as create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override
from omegaconf import MISSING, AnyNode, Container, DictConfig, OmegaConf, StringNode, ValueNode, flag_override


class ConfigLoader(ConfigLoaderImpl):
    """Hydra's config loader with two hooks. Each receives the overrides that set a value rather than a config group."""

    def filter_defaults(
        self, defaults: list[ResultDefault], load_default: Callable[[ResultDefault], Any], overrides: list[Override]
    ) -> list[ResultDefault]:
        """Return the entries of the defaults list to merge."""
        return defaults

    def prepare_overrides(self, config: DictConfig, overrides: list[Override]) -> None:
        """Check or modify `overrides` before they are applied to the merged `config`."""

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        self._value_overrides = [
            override
            for override in parsed
            if not override.is_sweep_override()
            and (isinstance(override.value(), dict) or not repository.group_exists(override.key_or_group))
        ]
        return parsed, repository

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        defaults = self.filter_defaults(
            defaults, lambda default: self._load_single_config(default, repo).config, self._value_overrides
        )
        config = super()._compose_config_from_defaults_list(defaults, repo)
        config.hydra.runtime.cwd = config.hydra.runtime.output_dir = _LiteralStringNode(MISSING)
        self.prepare_overrides(config, self._value_overrides)
        return config


class _LiteralStringNode(StringNode):
    """Escapes each assigned string. Hydra assigns raw paths, in which `${` would start an interpolation."""

    def __deepcopy__(self, memo: dict[int, Any]) -> StringNode:
        self._deepcopy_impl(duplicate := _LiteralStringNode(), memo)
        return duplicate

    def _set_value(self, value: Any, flags: dict[str, bool] | None = None) -> None:
        super()._set_value(escape_interpolations(value) if isinstance(value, str) else value, flags)


def escape_interpolations(text: str) -> str:
    """Return the config value that resolves to `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # Before an interpolation, backslashes count in pairs.


def parse_override_values(line: str) -> list[Any]:
    """Return an override's value, or each choice of its sweep, with quoted strings as `QuotedString`."""
    value = OverridesParser.create().parse_override(line)._value
    return value.list if isinstance(value, ChoiceSweep) else [value]


def format_override_values(values: list[Any]) -> str:
    """The inverse of `parse_override_values`, without the key."""
    return ",".join(map(Override._get_value_element_as_str, values))


def replace_strings(node: Any, replace: Callable[[str], str]) -> None:
    """Apply `replace` in place to each unresolved string under `node`, including the read-only ones."""
    if isinstance(node, ValueNode):
        if isinstance(text := node._value(), str) and (replacement := replace(text)) != text:
            with flag_override(node, "readonly", False):
                node._set_value(replacement)
    elif isinstance(node, Container) and isinstance(children := node._value(), dict | list):
        for child in children.values() if isinstance(children, dict) else children:
            replace_strings(child, replace)


def resolve_string(text: str, parent: Container) -> Any:
    """Resolve the interpolations in `text` as if it were a value of `parent`."""
    return AnyNode(text, parent=parent)._dereference_node()._value()


def iterate_sweep_jobs(loader: ConfigLoader, config: DictConfig) -> Iterator[DictConfig]:
    """Yield the config of each job of Hydra's basic sweeper, in its order, without creating directories."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)
    lines = [*(f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()), *overrides]
    (jobs,) = BasicSweeper.split_arguments(OverridesParser.create(loader).parse_overrides(lines), None)
    for job_index, job_overrides in enumerate(jobs):
        job_config = loader.load_sweep_config(config, job_overrides)
        job_config.hydra.job.id = job_config.hydra.job.num = job_index
        yield job_config
