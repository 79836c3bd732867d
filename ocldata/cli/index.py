"""`ocldata index`: write index files to publish beside shards."""

import argparse

lazy from tqdm import tqdm

from ocldata.io.threads import map_in_daemon_threads
lazy from ocldata.sources.shards.locate import locate_shards
lazy from ocldata.sources.shards.published import publish_shard_index

_THREAD_COUNT = 8


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="ocldata index",
        description="Write an index file beside each shard. Uploaded with the shards, these let training "
        "start without downloading them all first. Shards on a local disk do not need them.",
    )
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help="files, directories, patterns or writable URLs")
    locations = parser.parse_args(argv).shards

    shards = locate_shards(locations)
    results = map_in_daemon_threads(publish_shard_index, shards, _THREAD_COUNT)
    names = list(tqdm(results, "Indexing", len(shards), leave=False, unit="shard", delay=1))
    print(f"Wrote {names[0]}" + (f" and {len(names) - 1} more." if len(names) > 1 else ""))
