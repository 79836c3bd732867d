"""`ocldata inspect`: show the counts, fields and transforms of shards, tables or a dataset config."""

from ocldata.cli.arguments import DATASET_USAGE, build_datamodule, create_dataset_parser, parse_source_arguments
lazy from ocldata.cli.reports.dataset import print_dataset
lazy from ocldata.cli.reports.stored import describe_source, open_source


def main(argv: list[str]) -> None:
    parser = create_dataset_parser(
        "inspect",
        f"[--allow-pickle] SHARDS_OR_TABLES...\n       %(prog)s [--split SPLIT] {DATASET_USAGE}",
        "Show counts, fields, dtypes, shapes and sizes. For a dataset config, show them for each split, with the "
        "transforms in running order and what a batch holds.",
    )
    options = parse_source_arguments(parser, argv, "shards, tables")
    if not options.is_config:
        print(describe_source(open_source(options.positionals, options.allow_pickle)))
    elif options.allow_pickle:
        parser.error("for a dataset config, write dataset.allow_pickle=true in place of --allow-pickle")
    else:
        datamodule = build_datamodule(options)
        print_dataset(datamodule, [options.split] if options.split else list(datamodule.splits))
