"""Find keys that repeat within or across splits."""

from collections.abc import Mapping

import numpy as np

from ocldata.errors import DataError
from ocldata.sources.shards.source import ShardSource
from ocldata.sources.shards.strings import hash_strings


def check_unique_keys(sources: Mapping[str, ShardSource]) -> None:
    """Raise a `DataError` that names the first repeated key and the shards that hold it."""
    hashes = {
        split: hash_strings(source.index.keys, source.index.key_bounds[:-1], source.index.key_bounds[1:])
        for split, source in sources.items()
    }
    ordered = np.concatenate([np.empty(0, np.uint64), *hashes.values()])
    ordered.sort()
    if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        return
    seen: dict[str, tuple[str, int]] = {}
    for split, source in sources.items():
        candidates = np.flatnonzero(np.isin(hashes[split], repeated))
        for row, key in zip(candidates.tolist(), source.get_keys(candidates), strict=True):
            first_split, first_row = seen.setdefault(key, (split, row))
            if (first_split, first_row) != (split, row):
                raise DataError(
                    f"Key {key!r} is in both {sources[first_split].get_shard_name(first_row)} ({first_split}) and "
                    f"{source.get_shard_name(row)} ({split}); {len(repeated)} of {len(ordered)} samples repeat a key. "
                    "Shards left by an earlier conversion do this: delete them, or convert into an empty directory."
                )
