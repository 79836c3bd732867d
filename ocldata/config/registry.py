"""The kinds of dataset config: each is a dataclass in Hydra's ConfigStore, and has a datamodule."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from ocldata.errors import ConfigError

Target = Callable[..., Any] | str

SCHEMA_PREFIX = "base_"

_DATAMODULES: dict[Any, Target] = {}


def register_dataset(kind: str, schema: type, datamodule: Target) -> None:
    """Build configs that start with `defaults: [base_KIND, _self_]` as `datamodule(**fields of schema)`.

    `datamodule` is a class, a function, or the dotted name of one.
    """
    if not (isinstance(schema, type) and is_dataclass(schema)):
        raise ConfigError(f"The schema of the dataset kind '{kind}' must be a dataclass, not {schema!r}.")
    ConfigStore.instance().store(group="dataset", name=SCHEMA_PREFIX + kind, node=schema, provider="ocldata")
    _DATAMODULES[schema] = datamodule


def list_schema_names() -> list[str]:
    return [
        name.removesuffix(".yaml") for name in ConfigStore.instance().list("dataset") if name.startswith(SCHEMA_PREFIX)
    ]


def restore_schemas(dataset: dict[str, Any]) -> Any:
    """Return a saved dataset config with the registered dataclass that has its keys and its `_target_`, if any."""
    if isinstance(members := dataset.get("datasets"), dict):
        dataset = dataset | {"datasets": {name: one and restore_schemas(one) for name, one in members.items()}}
    schemas = [
        schema
        for schema in _DATAMODULES
        if schema.__dataclass_fields__.keys() == dataset.keys()
        and getattr(schema, "_target_", None) == dataset.get("_target_")
    ]
    if len({_DATAMODULES[schema] for schema in schemas}) > 1:
        raise ConfigError("Several registered dataset kinds fit the saved config. Add +dataset=NAME and the model's.")
    return OmegaConf.structured(schemas[0](**dataset)) if schemas else dataset


def get_schema(node: DictConfig) -> Any:
    """The registered dataclass that describes `node`. None if there is none, or `node` names a target of its own."""
    schema = OmegaConf.get_type(node)
    if schema in _DATAMODULES and node.get("_target_") == getattr(schema, "_target_", None):
        return schema
    return None


def get_target(node: Any) -> Target | None:
    """The callable or dotted name that builds `node`. None for plain values, lists and mappings."""
    if not isinstance(node, DictConfig):
        return None
    return _DATAMODULES.get(get_schema(node)) or node.get("_target_")
