"""What the id 255 means in a dataset's masks. One mask cannot tell, so all of them decide together."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress

import numpy as np

from ocldata.errors import MissingDataError, SampleError
from ocldata.io.storage import atomic_write, get_cache_directory
from ocldata.sources.base import Source
from ocldata.sources.shards import ShardSource
from ocldata.sources.shards.shard import compute_digest

DESCRIPTIONS = {
    "binary": "binary, since the only ids are 0 and 255; 255 is the object",
    "void": "ids, where 255 is void",
    "ids": "ids, which exceed 255, so 255 is an ordinary id",
}


def detect_mask_encoding(sources: Sequence[Source]) -> str:
    """Return a key of `DESCRIPTIONS` for the field `mask`. The result is cached by the sources' identities."""
    path = get_cache_directory("indexes") / compute_digest("masks", [source.identity for source in sources])
    with suppress(OSError):
        if (encoding := path.read_text("ascii", "replace")) in DESCRIPTIONS:
            return encoding
    encoding = _scan_masks(source for source in sources if "mask" in source.fields)
    with suppress(OSError), atomic_write(path) as file:  # A full disk costs time only.
        file.write(encoding.encode())
    return encoding


def detect_shard_mask_encoding(splits: Iterable[str]) -> str:
    """`detect_mask_encoding` for the shards of those `splits` that exist."""
    sources = []
    for shards in splits:
        with suppress(MissingDataError):
            sources.append(ShardSource(shards))
    return detect_mask_encoding(sources)


def _scan_masks(sources: Iterable[Source]) -> str:
    has_other_ids = False
    for source in sources:
        with closing(source):
            for row in np.arange(len(source))[:, None]:
                with suppress(SampleError):  # Reported when a loader reads the sample.
                    mask = next(source.read(row, ("mask",))).get("mask", np.zeros(0))
                    if mask.dtype != np.uint8 and mask.max(initial=0) > 255:
                        return "ids"
                    has_other_ids = has_other_ids or bool(((mask != 0) & (mask != 255)).any())
    return "void" if has_other_ids else "binary"
