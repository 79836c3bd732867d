"""The loader. It needs neither Lightning nor Hydra."""

from ocldata.loading.build import build_loader
from ocldata.loading.loader import Loader
from ocldata.loading.state import LoaderState
from ocldata.planning import DatasetSpec, Mixture

__all__ = ["DatasetSpec", "Loader", "LoaderState", "Mixture", "build_loader"]
