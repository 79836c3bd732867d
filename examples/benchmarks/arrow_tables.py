"""Rows per second of later epochs of shuffled int16 tokens as int64, beside Hugging Face `datasets` in a DataLoader."""

from collections.abc import Iterator
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader

from ocldata import ArrowDataModule

from .harness import Options, Row, measure_in_turns, time_loader


def collate_padded(samples: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return ids, torch.stack([sample["label"] for sample in samples])


def measure_rows(options: Options) -> Iterator[Row]:
    datasets.disable_progress_bars()
    rng, row_count = np.random.default_rng(0), 32 * options.samples
    tokens = rng.integers(1, 30_000, 128 * row_count, np.int16)
    offsets = np.cumsum([0, *rng.integers(16, 129, row_count)]).astype(np.int32)
    for title, column, collate, peer_collate in [
        ("128 tokens", pa.FixedSizeListArray.from_arrays(tokens, 128), "stack", None),
        ("16 to 128 tokens, padded", pa.ListArray.from_arrays(offsets, tokens), "pad", collate_padded),
    ]:
        table = pa.table({"input_ids": column, "label": rng.integers(0, 10, row_count, np.int16)})
        datasets.Dataset(table, fingerprint=collate).save_to_disk(directory := options.root / collate)
        dataset = datasets.load_from_disk(directory).with_format("torch")
        creators = (
            partial(ArrowDataModule, directory, collate=collate, dtypes={"integers": "int64"}, **options.batching),
            partial(DataLoader, dataset, shuffle=True, collate_fn=peer_collate, **options.peer_batching),
        )
        own, peer = measure_in_turns(options.rounds, *(partial(time_loader, one, options.seconds) for one in creators))
        yield {"Rows": title, "ocldata": own.later_rate, "`datasets`": peer.later_rate}
