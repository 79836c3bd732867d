"""`ocldata preview`: draw the model's input."""

from pathlib import Path

from ocldata.cli import arguments
from ocldata.cli.text import format_count
from ocldata.errors import ConfigError
lazy from ocldata.cli.reports.sheet import render_split


def main(argv: list[str]) -> None:
    parser = arguments.create_dataset_parser(
        "preview",
        f"[--split SPLIT] [--samples N] [--output PNG] {arguments.DATASET_USAGE}",
        "Draw the first samples that the loader delivers, from the first split unless one is named: images with "
        "their masks and boxes, clips as strips, and point clouds from above.",
    )
    parser.add_argument("--samples", type=arguments.parse_positive_integer, default=8, metavar="N", help="default: 8")
    parser.add_argument("--output", type=Path, default="preview.png", metavar="PNG", help="default: preview.png")
    options = parser.parse_intermixed_args(argv)
    if options.output.suffix.lower() != ".png":
        parser.error(f"--output names a .png file, not {options.output}")
    datamodule = arguments.build_datamodule(options)
    split = arguments.choose_split(options, datamodule)

    sheet, path = render_split(datamodule, split, options.samples), options.output.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.image.save(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {options.output}: {error.strerror}.") from None
    samples = format_count(sheet.sample_count, f"{split} sample")
    print(f"Wrote {options.output}: {samples}, with {', '.join(sheet.rendered_fields)}.")
    if sheet.omitted_fields:
        print(f"Not drawn: {', '.join(sheet.omitted_fields)}.")
