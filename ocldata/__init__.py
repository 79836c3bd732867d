"""Exact and fast training data from plain tar shards.

Importing this package registers the resolvers, the schemas and the config groups with Hydra. Everything that needs
torch is imported on first use, so that the command line starts at once.
"""

import importlib
import importlib.util
from typing import Any
lazy from importlib.metadata import version

from ocldata.config import load_datamodule, register_dataset
lazy from ocldata.collate import collate_with_autopadding, collate_with_batch_size, register_collate
lazy from ocldata.datasets import (
    ArrowDataModule,
    DirectoryDataModule,
    DummyDataModule,
    MixedDataModule,
    PoissonSampler,
    TorchDataModule,
    WebdatasetDataModule,
)
lazy from ocldata.prepare import ShardWriter

__all__ = [
    "ArrowDataModule",
    "DirectoryDataModule",
    "DummyDataModule",
    "MixedDataModule",
    "PoissonSampler",
    "ShardWriter",
    "TorchDataModule",
    "WebdatasetDataModule",
    "collate_with_autopadding",
    "collate_with_batch_size",
    "load_datamodule",
    "register_collate",
    "register_dataset",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return version("ocldata")
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"ocldata.{name}"):
        return importlib.import_module(f"ocldata.{name}")
    raise AttributeError(f"module 'ocldata' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
