"""Lightning datamodules, and what is used together with them."""

from ocldata.collate import Pad, collate_with_autopadding, collate_with_batch_size, register_collate
from ocldata.datasets.base import DataModule
from ocldata.datasets.dummy import DummyDataModule
from ocldata.datasets.mixed import MixedDataModule
from ocldata.datasets.webdataset import WebdatasetDataModule
from ocldata.sampling.poisson import PoissonSampler
lazy from ocldata.datasets.arrow import ArrowDataModule
lazy from ocldata.datasets.directory import DirectoryDataModule
lazy from ocldata.datasets.torch_dataset import TorchDataModule

__all__ = [
    "ArrowDataModule",
    "DataModule",
    "DirectoryDataModule",
    "DummyDataModule",
    "MixedDataModule",
    "Pad",
    "PoissonSampler",
    "TorchDataModule",
    "WebdatasetDataModule",
    "collate_with_autopadding",
    "collate_with_batch_size",
    "register_collate",
]
