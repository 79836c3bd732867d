"""Random data that can replace any dataset."""

from ocldata.datasets.base import DataModule, select_splits
from ocldata.options import SPLITS, DummyConfig, check_count
from ocldata.sources.generated import GeneratedSource

_POSITIONAL = (
    *("data_shapes", "data_types", "batch_size", "eval_batch_size", "train_transforms", "eval_transforms"),
    *("train_size", "val_size", "test_size", "train_shards", "val_shards", "test_shards", "num_workers"),
)


class DummyDataModule(DataModule, config=DummyConfig, positional=_POSITIONAL):
    """Samples generated on demand from the seed.

    Args:
        data_shapes: The shape of each field.
        data_types: The type of each field: `image`, `binary`, `uniform`, `mask`, `categorical_N`, `categorical_LO_HI`.
        train_size, val_size, test_size: The lengths. They default to 3 batches and a sample, 2 batches, and 2 batches.

    The other arguments are those of `WebdatasetDataModule`. Those about shards are ignored.
    """

    drops_last = False

    @property
    def splits(self) -> dict[str, int]:
        return select_splits(self, "size")

    def check_options(self) -> None:
        batch_size = self.get_options().batch_size
        for split, default in zip(SPLITS, (3 * batch_size + 1, 2 * batch_size, 2 * batch_size), strict=True):
            setattr(self, f"{split}_size", check_count(f"{split}_size", self.splits.get(split, default)))
        super().check_options()
        self.open_source("train")

    def open_source(self, split: str) -> GeneratedSource:
        options = self.get_options()
        return GeneratedSource(options.data_shapes, options.data_types, self.splits[split], self.get_seed(), split)
