"""Index one shard from its own bytes."""

import os

from ocldata.errors import DataError
from ocldata.sources.shards.decompression import MAGIC_SIZE, find_decompressor
from ocldata.sources.shards.download_cache import ShardDownloadCache
from ocldata.sources.shards.index import Index
from ocldata.sources.shards.pread import OpenFile
from ocldata.sources.shards.scan import scan_tar
from ocldata.sources.shards.shard import Shard, get_file_version_tag, wait_for_timestamp_change


def build_index(shard: Shard, downloads: ShardDownloadCache) -> Index:
    """A shard that has to be read from a copy gets the "size" and "digest" of its stored bytes in `metadata`."""
    if shard.is_local and (index := _scan_in_place(shard)) is not None:
        return index
    file, contents = downloads.download_unindexed(shard)
    index = scan_tar(file.descriptor, shard.name)
    index.metadata |= contents._asdict()
    return index


def _scan_in_place(shard: Shard) -> Index | None:
    try:
        file = OpenFile(shard.location)
        wait_for_timestamp_change(os.fstat(file.descriptor).st_ctime_ns)
        compressed = find_decompressor(os.pread(file.descriptor, MAGIC_SIZE, 0))
    except OSError as error:
        raise DataError(f"Cannot read shard {shard.name}: {error.strerror}.") from None
    index = None if compressed else scan_tar(file.descriptor, shard.name)
    if get_file_version_tag(os.fstat(file.descriptor)) != shard.version_tag:
        raise DataError(f"Shard {shard.name} changed after it was found. Start again once it is written.")
    return index
