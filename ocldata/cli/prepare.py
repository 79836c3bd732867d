"""`ocldata prepare`: download or convert a dataset into shards."""

import argparse
import os
import shlex
from pathlib import Path

from ocldata.errors import ConfigError
lazy from ocldata.prepare.catalog import Recipe, get_recipe
lazy from ocldata.prepare.manifest import Manifest
lazy from ocldata.prepare.run import prepare_dataset

# The catalog imports every converter, which --help should not wait for. A test checks that the two agree.
_NAMES = (
    "clevr, cater, tetrominoes, multi_dsprites, objects_room, movi_a, movi_b, movi_c, movi_d, movi_e, movi_a_256, "
    "movi_b_256, movi_c_256, movi_d_256, movi_e_256, clevrtex, clevrtex_pbg, clevrtex_vbg, clevrtex_grassbg, "
    "clevrtex_camo, clevrtex_outd, coco, coco_panoptic, coco_stuff, voc2012, ytvis2019, ytvis2021, davis2017, "
    "davis2017_unsupervised, clevr_v1, clevrer, semantic_kitti, folder, scenes"
)
_SMALL_TRAINING_SET = 256


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="ocldata prepare", description="Download or convert a dataset into shards.")
    parser.add_argument("name", metavar="NAME", help=f"{_NAMES}; or a dataset config's name, such as clevr6")
    parser.add_argument("--source", metavar="PATH_OR_URL", help="a file, archive or directory (default: download)")
    parser.add_argument("--output", metavar="DIR", help="where the dataset's directory goes (default: $DATASET_PREFIX)")
    parser.add_argument("--limit", type=int, metavar="N", help="take N samples over all splits, reading only those")
    parser.add_argument("--workers", type=int, metavar="N", help="default: one per core")
    parser.add_argument("--masks", metavar="PATH_OR_URL", help="for `folder`: masks, named and arranged as the files")
    parser.add_argument(
        "--layout",
        action="append",
        default=[],
        metavar="PATTERN",
        help="for `folder`: where the samples are, such as '{split}/{class}' or 'val=holdout'; may be repeated",
    )
    parser.add_argument(
        "--mask-layout", action="append", default=[], metavar="PATTERN", help="the same for masks, or `none`"
    )
    parser.add_argument("--columns", type=int, metavar="N", help="for `semantic_kitti`: float32 values for each point")
    options = parser.parse_args(argv)

    recipe = get_recipe(options.name)
    if recipe.name == "scenes" and not options.output:
        raise ConfigError("Pass --output DIR: generated scenes take CLEVR's directory, so they need their own prefix.")
    if not (output := options.output or os.environ.get("DATASET_PREFIX")):
        raise ConfigError("Say where datasets go: set DATASET_PREFIX, or pass --output DIR.")
    if "://" in output:
        raise ConfigError("Shards are written to a local directory, not to a URL. Pass --output DIR, then upload it.")
    prefix = Path(output).expanduser().absolute()
    keywords = {name: value for name, value in vars(options).items() if name not in ("name", "output")}
    manifest = prepare_dataset(options.name, prefix, **keywords)
    print(f"{prefix / recipe.directory} holds {manifest.format_summary()}.")
    print(_format_next_command(options.name, recipe, manifest, prefix))


def _format_next_command(name: str, recipe: Recipe, manifest: Manifest, prefix: Path) -> str:
    configs = recipe.configs or (recipe.name,)
    arguments = ["python -m ocldata.train", f"+dataset={name if name in configs else configs[0]}"]
    if Path(os.environ.get("DATASET_PREFIX", os.devnull)).expanduser().absolute() != prefix:
        arguments.insert(0, f"DATASET_PREFIX={shlex.quote(str(prefix))}")
    arguments += map(shlex.quote, manifest.overrides)
    if not (train_count := manifest.counts.get("trainaug") or manifest.counts.get("train")):
        mode = "test" if manifest.counts.keys() == {"test"} else "validate"
        return f"To evaluate:\n  {' '.join(arguments)} mode={mode} load_checkpoint=RUN"
    if train_count < _SMALL_TRAINING_SET:
        arguments.append(f"dataset.batch_size={min(max(train_count // 4, 1), 4)}")  # A filter may keep a quarter.
    return f"To train:\n  {' '.join(arguments)}"
