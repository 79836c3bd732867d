"""Generated records: sixteen measurements, and a diagnosis that depends on them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MEASUREMENTS = 16


def write_records(output_directory: str, row_count: int, seed: int) -> str:
    """Write a Parquet file with one row per person, unless it exists. Returns its path."""
    path = Path(output_directory, f"records-{row_count}-{seed}.parquet")
    if not path.exists():
        rng = np.random.default_rng(seed)
        measurements = rng.normal(size=(row_count, MEASUREMENTS)).astype(np.float16)
        risk = measurements @ np.linspace(-1, 1, MEASUREMENTS) + rng.normal(scale=0.3, size=row_count)
        columns = {
            "measurements": pa.FixedSizeListArray.from_arrays(measurements.ravel(), MEASUREMENTS),
            "diagnosis": risk > 0,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        pq.write_table(pa.table(columns), temporary_path)
        temporary_path.replace(path)
    return str(path)
