"""Any directory of images, videos or arrays, as `ocldata.sources.directory` lays it out."""

from typing import Any

from ocldata.errors import DataError
from ocldata.prepare.job import Job
from ocldata.prepare.listing import FileListing, InputFile
from ocldata.prepare.writer import Sample
from ocldata.sources.directory import SampleFiles, resolve_layout
from ocldata.sources.directory.alignment import decode_mask
from ocldata.sources.directory.mask_encoding import DESCRIPTIONS, detect_shard_mask_encoding
from ocldata.sources.directory.names import find_split_directories, get_extension, get_member_suffix

_SMALL_FILE_BYTES = 2**14


def convert_dataset(job: Job) -> None:
    options, listing = job.options, job.inputs.list_files()
    external_masks = _index_by_path(job.inputs.list_files(source=options.masks)) if options.masks else None
    mask_locations = {file.location for file in (external_masks or {}).values()}
    files = {path: file for path, file in _index_by_path(listing).items() if file.location not in mask_locations}
    try:
        layout = resolve_layout(
            files, layout=options.layout, mask_layout=options.mask_layout, mask_paths=external_masks
        )
    except DataError as error:
        raise DataError(f"{listing.location}: {error}") from None
    print(f"Found in {listing.location}:", *layout.format_summary().splitlines(), sep="\n  ", flush=True)
    job.classes = layout.classes

    def convert_sample(sample: SampleFiles) -> Sample:
        file = files[sample.path]
        if not (data := file.read()):
            raise DataError(f"{file.location} is empty.")
        fields: dict[str, Any] = {"__key__": sample.key, get_member_suffix(get_extension(sample.path)): data}
        if sample.mask_path is not None:
            mask_file = (external_masks or files)[sample.mask_path]
            image = data if layout.field == "image" else None
            fields["mask.npy.gz"] = decode_mask(
                get_extension(sample.mask_path), mask_file.location, image, file.location, mask_file.read()
            )
        if sample.label is not None:
            fields["label.cls"] = sample.label
        return fields

    first = next(iter(layout.splits.values()))[0]
    has_masks = first.mask_path is not None
    # Without masks, files are only copied, which for large files runs almost entirely without the GIL.
    are_small = layout.field != "video" and len(files[first.path].read()) < _SMALL_FILE_BYTES
    job.write_samples(
        job.select_samples({"train": [], **layout.splits}), convert_sample, holds_gil=has_masks or are_small
    )
    if has_masks and layout.field == "image":
        job.mask_encoding = detect_shard_mask_encoding([str(job.directory / split) for split in job.counts])
        print(f"  masks: {DESCRIPTIONS[job.mask_encoding]}")


def _index_by_path(listing: FileListing) -> dict[str, InputFile]:
    """Map relative paths to files. An archive of a directory starts with that directory's name, which is dropped."""
    roots = {"".join(file.name.partition("/")[:2]) for file in listing.entries}
    root = roots.pop() if len(roots) == 1 and listing.entries[0].is_archive_member else ""
    root = root if root.endswith("/") and not find_split_directories([root]) else ""
    files: dict[str, InputFile] = {}
    for file in listing.entries:
        if files.setdefault(file.name.removeprefix(root), file) is not file:
            raise DataError(f"{file.location} occurs twice.")
    return files
