"""Print the tables of docs/performance.md as Markdown. In each table, ocldata and its peers take turns.

Needs the `bench` extra. Several gigabytes of temporary files are written to $TMPDIR, which should be on a disk.
"""

import argparse
import importlib
import os
import platform
import tempfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

from .harness import Options, print_rows, use_environment

TABLES = (
    *("loaders", "recipes", "decoding", "cold_storage", "cache_budget", "remote", "startup", "directory"),
    *("many_files", "torch_dataset", "arrow_tables", "joins", "padding", "point_clouds", "features"),
    *("video", "gil", "revisions", "gpu"),
)
# Imported on first use, which would otherwise count toward the first row's first epoch. `startup` times imports.
PRELOADED_MODULES = ("ocldata.datasets.webdataset", "ocldata.sources.shards.source", "fsspec.implementations.http")
PACKAGES = ("ocldata", "torch", "torchvision", "pytorch-lightning", "webdataset", "litdata", "albumentations")


def parse_arguments(argv: Sequence[str] | None) -> dict:
    parser = argparse.ArgumentParser(
        "python -m examples.benchmarks", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}; by default, all")
    parser.add_argument("--data", type=Path, help="laid out like $DATASET_PREFIX; by default, data is generated")
    parser.add_argument("--rounds", type=int, help="of which each figure is the median; the default is the table's")
    parser.add_argument("--samples", type=int, help=f"scales every table's data (default: {Options.samples})")
    parser.add_argument("--batch-size", type=int, help=f"default: {Options.batch_size}")
    parser.add_argument("--workers", type=int, help=f"default: {Options.workers}")
    parser.add_argument("--seconds", type=float, help=f"spent on later epochs at least (default: {Options.seconds})")
    parser.add_argument("--only", type=lambda text: text.split(","), help="workloads or recipes, such as clevr,coco")
    parser.add_argument("--baseline", type=Path, help="the other checkout, for the table `revisions`")
    arguments = vars(parser.parse_args(argv))
    skipped = {"revisions": "baseline" not in arguments, "gpu": not torch.cuda.is_available()}
    tables = arguments.setdefault("tables", [name for name in TABLES if not skipped.get(name)])
    if unknown := [name for name in tables if name not in TABLES]:
        parser.error(f"unknown table {unknown[0]!r}; choose from {', '.join(TABLES)}")
    if "revisions" in tables and not ("baseline" in arguments and (arguments["baseline"] / "ocldata").is_dir()):
        parser.error("the table `revisions` needs --baseline, a checkout of ocldata")
    if "data" in arguments and not arguments["data"].is_dir():
        parser.error(f"--data {arguments['data']} is not a directory")
    for name in ("rounds", "samples", "batch_size", "workers"):
        if arguments.get(name, 1) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return arguments


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    hardware = [f"{os.process_cpu_count()} cores of {model}", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    hardware += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    versions = {name: package.version for name in PACKAGES for package in distributions(name=name)}
    software = [f"Python {platform.python_version()}", *map(" ".join, versions.items())]
    return f"{', '.join(hardware)}; {', '.join(software)}."


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    torch.set_num_threads(1)  # Idle OpenMP threads would compete with the workers.
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    print(describe_machine())
    for name in arguments.pop("tables"):
        with (
            tempfile.TemporaryDirectory() as root,
            use_environment(
                DATASET_PREFIX=root,
                OCLDATA_CACHE=f"{root}/cache",
                NO_ALBUMENTATIONS_UPDATE="1",  # These two would otherwise check for updates over the network.
                LITDATA_DISABLE_VERSION_CHECK="1",
                no_proxy="127.0.0.1",
            ),
        ):
            table = importlib.import_module(f".{name}", __package__)
            options = Options(Path(root), **{"rounds": getattr(table, "ROUNDS", Options.rounds)} | arguments)
            print(f"\n## {name}\n\n{table.__doc__.strip()}\n\n({options.describe()})", flush=True)
            print_rows(table.measure_rows(options))


if __name__ == "__main__":
    main()
