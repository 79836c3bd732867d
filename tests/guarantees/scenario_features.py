"""A frozen encoder after a flip, alone and in a mixture."""

from ocldata import MixedDataModule, WebdatasetDataModule
from ocldata import transforms as T
from tests.support.encoders import CountingEncoder, write_images


def write_data(directory):
    write_images(directory / "train")
    write_images(directory / "val", [5])


def create_flipped(directory, **options):
    chain = {"a": T.RandomHorizontalFlip(), "b": T.Normalize(), "c": T.ModelFeatures(CountingEncoder())}
    splits = directory / "train", directory / "val"
    return WebdatasetDataModule(*splits, train_transforms=chain, eval_transforms=chain, **options)


def create_mixture(directory, **options):
    datasets = {name: create_flipped(directory) for name in ("first", "second")}
    datasets["second"].train_transforms["d"] = T.SimpleTransform({"features": abs})
    return MixedDataModule(datasets, **options)
