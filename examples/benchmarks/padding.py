"""The share of an epoch's tokens that are padding, for log-normal lengths with a median of 100 and at most 1,024."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ocldata import ArrowDataModule
from ocldata.transforms import PackSequences

from .harness import Options, Row

ROUNDS = 1


def measure_rows(options: Options) -> Iterator[Row]:
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.8, 32 * options.samples).clip(1, 1024).astype(int)
    tokens = pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), np.ones(lengths.sum(), np.int16))
    pyarrow.parquet.write_table(pa.table({"tokens": tokens}), path := options.root / "tokens.parquet")
    for title, arguments in {
        "Shuffled": {"collate": "pad"},
        "`sampling: bucketed`": {"collate": "pad", "sampling": "bucketed", "sampling_field": "tokens"},
        "`PackSequences`, rows of 1,024": {"train_transforms": {"pack": PackSequences("tokens", 1024)}},
    }.items():
        datamodule = ArrowDataModule(path, **arguments, **options.batching)
        batches = [batch["tokens"].numpy().ravel() == 0 for batch in datamodule.train_dataloader()]
        datamodule.close()
        yield {"Batches": title, "Sequences": f"{len(lengths):,}", "Padding, %": 100 * np.concatenate(batches).mean()}
