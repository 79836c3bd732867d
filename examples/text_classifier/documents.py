"""Generated documents: each topic uses its own words a little more often than the others do."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_documents(output_directory: str, row_count: int, vocabulary_size: int, topics: int, seed: int) -> str:
    """Write a Parquet file of int16 tokens and int8 labels, unless it exists. Returns its path."""
    path = Path(output_directory, f"documents-{row_count}-{vocabulary_size}-{topics}-{seed}.parquet")
    if not path.exists():
        rng = np.random.default_rng(seed)
        labels, lengths = rng.integers(topics, size=row_count), rng.integers(8, 65, row_count)
        on_topic = rng.random(lengths.sum()) < 0.4
        word_topics = np.where(on_topic, labels.repeat(lengths), rng.integers(topics, size=lengths.sum()))
        tokens = rng.integers(vocabulary_size // topics, size=lengths.sum()) * topics + word_topics
        documents = pa.ListArray.from_arrays([0, *lengths.cumsum()], pa.array(tokens, pa.int16()))
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        pq.write_table(pa.table({"input_ids": documents, "label": pa.array(labels, pa.int8())}), temporary_path)
        temporary_path.replace(path)
    return str(path)
