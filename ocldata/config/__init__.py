"""Compose YAML and Hydra overrides, and build the objects that they describe."""

from ocldata.config.datamodules import compose_datamodule, load_datamodule, make_datamodule
from ocldata.config.registry import register_dataset
from ocldata.config.resolvers import register_resolvers
from ocldata.config.search_path import register_plugins
from ocldata.options import (
    ArrowConfig,
    DatasetConfig,
    DirectoryConfig,
    DummyConfig,
    MixedConfig,
    TorchConfig,
    WebdatasetConfig,
)

__all__ = [
    "ArrowConfig",
    "DatasetConfig",
    "DirectoryConfig",
    "DummyConfig",
    "MixedConfig",
    "TorchConfig",
    "WebdatasetConfig",
    "compose_datamodule",
    "load_datamodule",
    "make_datamodule",
    "register_dataset",
]

register_resolvers()
register_plugins()
register_dataset("webdataset", WebdatasetConfig, WebdatasetConfig._target_)
register_dataset("dummy", DummyConfig, DummyConfig._target_)
register_dataset("arrow", ArrowConfig, ArrowConfig._target_)
register_dataset("directory", DirectoryConfig, DirectoryConfig._target_)
register_dataset("torch", TorchConfig, TorchConfig._target_)
register_dataset("mixed", MixedConfig, MixedConfig._target_)
