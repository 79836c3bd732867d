"""What the TFRecord datasets share: files numbered "-NNNNN-of-NNNNN", read as one sequence of records."""

from collections.abc import Iterator, Sequence

from ocldata.errors import MissingDataError
from ocldata.prepare.listing import FileListing, InputFile, add_read_context
from ocldata.prepare.tfrecord import Record, read_records


def find_numbered_files(files: FileListing, stem: str) -> tuple[list[InputFile], bool]:
    """Return the files in order, and whether all exist. A gap raises: records are keyed by index."""
    found = files.find_files(rf"{stem}-(\d+)-of-(\d+)")
    numbers = sorted(found)
    for expected, (number, total) in enumerate(numbers):
        if int(number) != expected:
            raise MissingDataError(
                f"File {expected:05d}-of-{total} is missing before {found[number, total].location}. Records are "
                "numbered across files, so a subset has to start with the first file and have no gaps."
            )
    return [found[key] for key in numbers], bool(numbers) and len(numbers) == int(numbers[0][1])


def read_all_records(files: Sequence[InputFile]) -> Iterator[Record]:
    for file in files:
        with add_read_context(file.location), file.open() as stream:
            yield from read_records(stream, file.location)
