"""The datasets that `ocldata prepare` knows. To add one, write a converter and list it here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ocldata.errors import ConfigError, format_suggestion
from ocldata.prepare.converters import clevr, clevrtex, davis, folder, generated, kitti, movi, multi_object, voc
from ocldata.prepare.converters.coco import instances, panoptic, stuff, ytvis
from ocldata.prepare.converters.coco.splits import ANNOTATED_SIZES
from ocldata.prepare.job import Job


class Recipe(NamedTuple):
    name: str
    directory: str
    convert: Callable[[Job], None]
    sizes: Mapping[str, int] | None = None
    """The samples in each split of the published dataset. Any other count marks the result as partial."""
    configs: tuple[str, ...] = ()
    """The dataset configs that read the directory, unless there is just one and it has the recipe's name."""
    default_limit: int | None = None
    options: tuple[str, ...] = ()
    """The fields of `ConverterOptions` that the converter reads."""
    required_source: str | None = None
    """What to pass as `--source`, if the dataset cannot be downloaded."""


def _create_multi_object_recipe(name: str) -> Recipe:
    _, sizes, _ = multi_object.SINGLE_FILE_DATASETS[name]
    return Recipe(name, name, partial(multi_object.convert_single_file, name), sizes)


def _create_movi_recipe(variant: str, resolution: int) -> Recipe:
    name = f"movi_{variant}" if resolution == 128 else f"movi_{variant}_{resolution}"
    return Recipe(
        name, name, partial(movi.convert_dataset, f"movi_{variant}", resolution), None, (name, f"{name}_image")
    )


def _create_clevrtex_recipe(variant: str) -> Recipe:
    name = "clevrtex" if variant == "full" else f"clevrtex_{variant}"
    return Recipe(name, name, partial(clevrtex.convert_dataset, variant), clevrtex.get_split_sizes(variant))


def _create_ytvis_recipe(year: int) -> Recipe:
    name, source = f"ytvis{year}", "the training frames and annotations from youtube-vos.org, which needs an account"
    return Recipe(name, name, partial(ytvis.convert_dataset, year), ytvis.SIZES_BY_YEAR[year], required_source=source)


_CATER_CONFIGS = ("cater", "cater6", "cater_image", "cater6_image")
RECIPES = (
    _create_multi_object_recipe("clevr")._replace(directory="clevr_with_masks", configs=("clevr", "clevr6")),
    Recipe("cater", "cater_with_masks", multi_object.convert_cater, multi_object.CATER_SIZES, _CATER_CONFIGS),
    *map(_create_multi_object_recipe, ("tetrominoes", "multi_dsprites", "objects_room")),
    *(_create_movi_recipe(variant, resolution) for resolution in (128, 256) for variant in "abcde"),
    *map(_create_clevrtex_recipe, clevrtex.IMAGE_COUNTS),
    Recipe("coco", "coco2017", instances.convert_dataset, instances.SIZES),
    Recipe("coco_panoptic", "coco_panoptic", panoptic.convert_dataset, ANNOTATED_SIZES),
    Recipe("coco_stuff", "coco_stuff", stuff.convert_dataset, ANNOTATED_SIZES),
    Recipe("voc2012", "voc2012", voc.convert_dataset, voc.SIZES, ("voc2012_trainaug",)),
    *map(_create_ytvis_recipe, ytvis.SIZES_BY_YEAR),
    *(
        Recipe(name, name, partial(davis.convert_dataset, is_unsupervised=is_unsupervised), davis.SIZES)
        for name, is_unsupervised in (("davis2017", False), ("davis2017_unsupervised", True))
    ),
    Recipe("clevr_v1", "clevr_v1", clevr.convert_clevr_v1, clevr.CLEVR_SIZES),
    Recipe("clevrer", "clevrer", clevr.convert_clevrer, clevr.CLEVRER_SIZES),
    Recipe(
        "semantic_kitti",
        "semantic_kitti",
        kitti.convert_dataset,
        kitti.SIZES,
        options=("columns",),
        required_source="the sweeps and their labels",
    ),
    Recipe(
        "folder",
        "folder",
        folder.convert_dataset,
        options=("masks", "layout", "mask_layout"),
        required_source="your files",
    ),
    Recipe("scenes", "clevr_with_masks", generated.convert_dataset, None, ("clevr",), generated.DEFAULT_COUNT),
)


def get_recipe(name: str) -> Recipe:
    """The recipe with this name, or the first one that makes the data of the config or the directory with this name."""
    names: dict[str, Recipe] = {}
    for recipe in RECIPES:
        for alias in (recipe.name, *recipe.configs, recipe.directory):
            names.setdefault(alias, recipe)
    if name not in names:
        raise ConfigError(f"There is no dataset named '{name}' to prepare. {format_suggestion(name, names)}")
    return names[name]
