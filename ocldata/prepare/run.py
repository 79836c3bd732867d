"""Prepare one dataset: run its converter in a hidden directory, and rename it on success."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import xxhash

from ocldata.core.resources import count_usable_cores
from ocldata.errors import ConfigError, DataError, OcldataError
from ocldata.io.storage import get_cache_directory
from ocldata.prepare.catalog import Recipe, get_recipe
from ocldata.prepare.inputs import InputOpener, compute_source_fingerprint
from ocldata.prepare.job import ConverterOptions, Job
from ocldata.prepare.manifest import Manifest, list_file_sizes
from ocldata.prepare.staging import stage_directory


def prepare_dataset(
    name: str,
    prefix: str | os.PathLike,
    *,
    source: str | os.PathLike | None = None,
    masks: str | os.PathLike | None = None,
    layout: str | Sequence[str] = (),
    mask_layout: str | Sequence[str] = (),
    columns: int | None = None,
    limit: int | None = None,
    workers: int | None = None,
) -> Manifest:
    """Write a dataset's directory under `prefix`, unless it exists. A subset with a smaller `limit` is replaced.

    Args:
        name: A dataset, or a shipped config that reads one.
        prefix: The directory of all datasets.
        source: A file, archive, directory or URL. By default the published files are downloaded.
        masks: For `folder`: a separate directory of masks.
        layout: For `folder`: patterns that select the samples, such as "{split}/{class}".
        mask_layout: For `folder`: patterns that select the masks.
        columns: For `semantic_kitti`: the number of float32 values for each point.
        limit: The number of samples in all splits together.
        workers: The number of threads or processes that convert. Defaults to the usable cores.
    """
    recipe = get_recipe(name)
    for option, value, minimum in (("limit", limit, 1), ("workers", workers, 0), ("columns", columns, 3)):
        if value is not None and value < minimum:
            raise ConfigError(f"--{option} must be at least {minimum}, not {value}.")
    source, masks = (None if path is None else os.fspath(path).removeprefix("file://") for path in (source, masks))
    layout, mask_layout = ((value,) if isinstance(value, str) else tuple(value) for value in (layout, mask_layout))
    options = ConverterOptions(masks, layout, mask_layout, columns)
    if unused := [option for option, value in options._asdict().items() if value and option not in recipe.options]:
        raise ConfigError(f"--{unused[0].replace('_', '-')} does not apply to `ocldata prepare {recipe.name}`.")
    if recipe.required_source and source is None:
        raise ConfigError(f"{recipe.name} cannot be downloaded: pass --source with {recipe.required_source}.")
    limit = limit or recipe.default_limit
    target, fingerprint = Path(prefix).expanduser() / recipe.directory, compute_source_fingerprint(source, masks)
    if layout or mask_layout or columns:
        fingerprint += xxhash.xxh3_64_hexdigest(ascii((layout, mask_layout, columns)).encode())
    find_previous = partial(_find_previous_manifest, target, recipe, fingerprint)
    previous = find_previous()
    if previous and (previous.complete or previous.limit is None or (limit is not None and limit <= previous.limit)):
        return previous

    download_directory = get_cache_directory("sources") / xxhash.xxh3_64_hexdigest(os.fsencode(target.resolve()))
    try:
        with stage_directory(target, may_replace=lambda: bool(find_previous())) as staging:
            download_directory.mkdir(exist_ok=True)
            with InputOpener(source, download_directory, streaming=limit is not None) as inputs:
                job = Job(inputs, staging, options, limit, count_usable_cores() if workers is None else workers)
                recipe.convert(job)
            if not job.counts:
                raise DataError(f"{source} holds no samples.")
            complete = job.counts == recipe.sizes if recipe.sizes else not job.is_truncated
            counts = dict(sorted(job.counts.items(), key=lambda item: (item[0] == "test", item[0])))
            files = list_file_sizes(staging)
            manifest = Manifest(
                recipe.name, complete, limit, fingerprint, counts, job.classes, files, job.mask_encoding, job.overrides
            )
            manifest.write(staging)
    except DataError as error:
        if not any(download_directory.glob("*")):
            raise
        raise type(error)(
            f"{error}\nThe next run resumes from the downloads in {download_directory}. Delete them to start over."
        ) from error
    except OcldataError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or target}: {error.strerror or error}.") from error
    shutil.rmtree(download_directory, ignore_errors=True)
    return manifest


def _find_previous_manifest(target: Path, recipe: Recipe, fingerprint: str) -> Manifest | None:
    """The manifest of an unmodified directory from the same source. Any other that has a manifest is refused."""
    if (manifest := Manifest.read(target)) is None:
        return None
    if (manifest.dataset, manifest.source) != (recipe.name, fingerprint):
        problem = "from another source, or one that has changed since, or with other options"
    elif manifest.files != list_file_sizes(target):
        problem = "but its files have changed since"
    else:
        return manifest
    raise ConfigError(
        f"{target} already holds {manifest.format_summary()}, {problem}. "
        "It is never overwritten: delete it, or pass --output."
    )
