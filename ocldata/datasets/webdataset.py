"""Tar shards."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ocldata.datasets.base import SHARED_POSITIONAL, DataModule, select_splits
from ocldata.errors import MissingDataError
from ocldata.options import WebdatasetConfig
from ocldata.sources.shards import ShardSource, check_unique_keys
from ocldata.sources.shards.locate import locate_shards
lazy from ocldata.prepare.manifest import Manifest


class WebdatasetDataModule(
    DataModule, config=WebdatasetConfig, positional=("train_shards", "val_shards", "test_shards", *SHARED_POSITIONAL)
):
    """Samples from tar shards, local or remote.

    Args:
        train_shards, val_shards, test_shards: Paths, patterns, directories, URLs or `pipe:` commands, or lists of them.
        decode: Another decoding for some fields, such as `{mask: labels}`.
        allow_pickle: Whether pickles and object arrays are loaded.
        unique_keys: Whether a key that repeats within or across splits is an error.
        download_lanes: How many remote shards are interleaved in the shuffle.

    The other arguments are those of `ocldata.options.DatasetConfig`.
    """

    _checked_splits: str | None = None

    @property
    def splits(self) -> dict[str, Any]:
        return select_splits(self, "shards")

    def open_source(self, split: str) -> ShardSource:
        sources = {split: self._open_shards(split)}
        if self.get_options().unique_keys and self._checked_splits != repr(self.splits):
            for other, shards in self.splits.items():
                # One set of shards may serve as two splits, and a missing split is reported when it is used.
                if all(shards != self.splits[name] for name in sources):
                    with suppress(MissingDataError):
                        sources[other] = self._open_shards(other)
            check_unique_keys(sources)
            self._checked_splits = repr(self.splits)
        return sources[split]

    def read_class_names(self, split: str) -> Sequence[str] | None:
        """Return those that `ocldata prepare` recorded, if it wrote all shards of the split with the same classes."""
        directories = {Path(shard.location).parent.parent for shard in locate_shards(self.splits[split])}
        recorded = {tuple(manifest.classes) if manifest else () for manifest in map(Manifest.read, directories)}
        return (recorded.pop() if len(recorded) == 1 else None) or super().read_class_names(split)

    def _open_shards(self, split: str) -> ShardSource:
        options = self.get_options()
        return ShardSource(
            self.splits[split],
            decode=options.decode,
            allow_pickle=options.allow_pickle,
            lane_count=options.download_lanes,
        )
