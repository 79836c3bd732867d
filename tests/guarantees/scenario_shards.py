"""Tar shards with a cached prefix and random transforms."""

from ocldata import WebdatasetDataModule
from ocldata.transforms import RandomCrop, Resize
from tests.support.batches import create_image
from tests.support.tars import write_shards


def write_data(directory):
    write_shards(directory, [10, 13], lambda number: {"image.npy": create_image(number), "number.cls": number})


def create_augmented(directory, **options):
    transforms = {"a": Resize(16), "b": RandomCrop(8)}
    return WebdatasetDataModule(directory, directory, train_transforms=transforms, **options)
