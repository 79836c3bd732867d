"""Directories of images, videos or arrays."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ocldata.datasets.base import DataModule, select_splits
from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.execution.transfer import Device
from ocldata.loading import Loader
from ocldata.options import DirectoryConfig
from ocldata.sources.base import Source
lazy from ocldata.sources.directory.holdout import warn_about_holdout
lazy from ocldata.sources.directory.index import DirectoryIndex, DirectorySelection, load_directory_index
lazy from ocldata.sources.directory.metadata import join_metadata
lazy from ocldata.sources.directory.source import DirectorySource


class DirectoryDataModule(DataModule, config=DirectoryConfig, positional=("root",)):
    """Images, videos or arrays that are read in place, with the layout rules of `ocldata prepare folder`.

    Args:
        root: The directory of all splits. Without a validation split, every tenth training sample is held out.
        train_directory, val_directory, test_directory: One directory for each split, in place of `root`.
        mask_directory: A separate directory of masks.
        layout, mask_layout: A pattern or a list of patterns that select the samples and the masks, such as
            `{split}/images/{class}`, where the names of the directories do not say.
        metadata: `auto` joins each `metadata.csv` and `metadata.jsonl` that has a column `file_name`. `optional` also
            keeps the files that have no row, and `off` joins nothing.
        decode: Another decoding for some fields, such as `{image: uint8}`.
        allow_pickle: Whether object arrays are loaded.

    The other arguments are those of `ocldata.options.DatasetConfig`.
    """

    _index: DirectoryIndex | None = None
    _is_initialized = False
    _has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_index": None}

    @property
    def splits(self) -> dict[str, Any]:
        if self.root is None:
            return select_splits(self, "directory")
        # The constructor reads no files: they may not exist until `prepare_data` has run.
        return dict.fromkeys(self._get_index().splits if self._is_initialized else ["train"], self.root)

    def check_options(self) -> None:
        if (self.root is None) == (not select_splits(self, "directory")):
            raise ConfigError(
                "DirectoryDataModule needs either root (dataset.root=PATH), or some of train_directory, val_directory"
                f" and test_directory{'' if self.root is None else ', but not both'}."
            )
        super().check_options()
        self._is_initialized = True

    def require_split(self, split: str) -> None:
        self._index = None  # Each loader lists the files again.
        super().require_split(split)

    def open_source(self, split: str) -> Source:
        options, index = self.get_options(), self._get_index()
        if split not in index.splits:
            raise MissingDataError(f"There is no image, video or array for the {split} split in {self.splits[split]}.")
        return join_metadata(
            DirectorySource(index, split, decode=options.decode, allow_pickle=options.allow_pickle),
            [] if options.metadata == "off" else index.metadata_paths,
            required=options.metadata == "auto",
            may_be_unlisted=split == "test",
            decode=options.decode,
        )

    def read_class_names(self, split: str) -> Sequence[str] | None:
        # A metadata file may replace the labels of one split, and the directories of another do not name those.
        sources = self.preview_sources() if self._get_index(trusts_timestamps=True).metadata_paths else []
        is_replaced = any("label" in source.fields and not source.class_names for source in sources)
        return None if is_replaced else self.open_source(split).class_names

    def preview_sources(self) -> list[Source]:
        """Open the valid splits to look at their fields, if possible without listing the files."""
        sources = []
        for split in self._get_index(trusts_timestamps=True).splits:
            with suppress(DataError):  # Reported when the split is used.
                sources.append(self.open_source(split))
        return sources

    def train_dataloader(self, device: Device = None) -> Loader:
        loader = super().train_dataloader(device)
        if self._get_index().has_holdout and not self._has_warned:
            warn_about_holdout("val")
            self._has_warned = True
        return loader

    def _get_index(self, trusts_timestamps: bool = False) -> DirectoryIndex:
        options = self.get_options()
        roots = {f"{split}/": path for split, path in select_splits(self, "directory").items()} or {"": options.root}
        selection = DirectorySelection(
            {prefix: _make_absolute(path) for prefix, path in roots.items()},
            options.layout or (),
            options.mask_layout or (),
            options.mask_directory and _make_absolute(options.mask_directory),
        )
        if self._index is None or self._index.selection != selection:
            self._index = load_directory_index(selection, trusts_timestamps)
        return self._index


def _make_absolute(path: str | os.PathLike[str]) -> str:
    return str(Path(path).expanduser().resolve())
