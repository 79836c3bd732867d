"""`ocldata verify`: decode every sample, and list the bad samples and shards."""

from ocldata.cli import arguments
from ocldata.core.resources import count_usable_cores
lazy from ocldata.cli.reports.verification import create_dataset_tasks, create_shard_tasks, run_tasks


def main(argv: list[str]) -> None:
    parser = arguments.create_dataset_parser(
        "verify",
        "[--workers N] [--allow-pickle] SHARDS...\n"
        f"       %(prog)s [--workers N] [--split SPLIT] {arguments.DATASET_USAGE}",
        "Decode every field of every sample. List what fails, and exit with status 1 if anything does.",
    )
    parser.add_argument("--workers", type=arguments.parse_positive_integer, metavar="N", help="default: one per core")
    options = arguments.parse_source_arguments(parser, argv, "shards,")
    worker_count = options.workers or count_usable_cores()
    if options.is_config:
        datamodule = arguments.build_datamodule(options)
        splits = [arguments.choose_split(options, datamodule)] if options.split else list(datamodule.splits)
        tasks = create_dataset_tasks(datamodule, splits, worker_count, options.allow_pickle)
    else:
        tasks = create_shard_tasks(options.positionals, worker_count, allow_pickle=options.allow_pickle)
    run_tasks(list(tasks), worker_count)
