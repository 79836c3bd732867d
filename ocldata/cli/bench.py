"""`ocldata bench`: time a dataset's first and later epochs, stage by stage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.utils import env_override

from ocldata.cli import arguments
from ocldata.io.cache_location import get_local_cache_root
from ocldata.io.storage import get_cache_directory, remove_path
lazy from ocldata.cli.reports.epochs import print_benchmark

_SHARED_KINDS = ("indexes", "downloads", "tables")


def main(argv: list[str]) -> None:
    parser = arguments.create_dataset_parser(
        "bench",
        f"[--split SPLIT] [--samples N | --all] {arguments.DATASET_USAGE}",
        "Time the loader without a model, on the first split unless one is named. The first epoch starts from an "
        "empty sample cache, which is removed afterwards.",
    )
    size_options = parser.add_mutually_exclusive_group()
    size_options.add_argument(
        "--samples", type=arguments.parse_positive_integer, metavar="N", help="stored samples (default: about 1 GB)"
    )
    size_options.add_argument("--all", action="store_true", help="use the whole split")
    options = parser.parse_intermixed_args(argv)
    with _use_empty_sample_cache():
        datamodule = arguments.build_datamodule(options)
        print_benchmark(datamodule, arguments.choose_split(options, datamodule), options.samples, options.all)


@contextmanager
def _use_empty_sample_cache() -> Iterator[None]:
    """Point this process and its workers at a new cache, on the usual disk, that shares all but the samples."""
    if (root := get_local_cache_root()) is None:
        yield
        return
    temporary_root = get_cache_directory("bench", root) / os.urandom(16).hex()
    try:
        temporary_root.mkdir(mode=0o700)
        for kind in _SHARED_KINDS:
            (temporary_root / kind).symlink_to(get_cache_directory(kind))
        with env_override({"OCLDATA_CACHE": str(temporary_root)}):
            yield
    finally:
        remove_path(temporary_root)
