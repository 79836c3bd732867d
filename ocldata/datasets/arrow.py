"""Arrow, Parquet, CSV and JSON Lines tables."""

from typing import Any

from ocldata.datasets.base import SHARED_POSITIONAL, DataModule, select_splits
from ocldata.options import ArrowConfig
from ocldata.sources.arrow import ArrowSource


class ArrowDataModule(
    DataModule, config=ArrowConfig, positional=("train_files", "val_files", "test_files", *SHARED_POSITIONAL)
):
    """Rows of Arrow IPC, Parquet, CSV, JSON Lines or `save_to_disk` tables.

    Args:
        train_files, val_files, test_files: Paths, patterns or directories, or lists of them.
        decode: A mode for an image column, or an extension for a binary column, or `txt` for a CSV column of text.
        allow_pickle: Whether `decode` may load pickles.

    The other arguments are those of `ocldata.options.DatasetConfig`.
    """

    @property
    def splits(self) -> dict[str, Any]:
        return select_splits(self, "files")

    def open_source(self, split: str) -> ArrowSource:
        options = self.get_options()
        return ArrowSource(self.splits[split], decode=options.decode, allow_pickle=options.allow_pickle)
