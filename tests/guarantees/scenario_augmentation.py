"""Color, geometry, policies and views after a cached prefix, on images of several sizes."""

import numpy as np

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from tests.support.tars import write_shards
from tests.support.transform_checks import create_sample


def write_data(directory):
    def build_members(number):
        sample = create_sample((20 + number % 3, 24, 3), number) | {"category": np.arange(1, 5)}
        return {f"{field}.npy": value for field, value in sample.items()}

    write_shards(directory, [7, 9], build_members)


def build_datamodule(directory, chain, **options):
    return WebdatasetDataModule(directory, train_transforms=dict(enumerate(chain)), **options)


def create_detection(directory, **options):
    fields = {"masks": "mask", "boxes": "boxes"}
    chain = [
        T.Pad(2, padding_mode="constant", **fields),
        T.RandomAffine(20, (0.1, 0.1), interpolation="bilinear", p=0.7, **fields),
        T.RandomResizedCrop(16, **fields),
        T.RemoveEmptyInstances("boxes", fields="category"),
        T.RandomVerticalFlip(**fields),
        T.RandomHorizontalFlip(**fields),
        T.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
        T.Normalize(),
        T.RandomErasing(value="random"),
    ]
    return build_datamodule(directory, chain, collate="pad", **options)


def create_views(directory, **options):
    colors = [T.RandomHorizontalFlip(), T.RandomGrayscale(0.3), T.GaussianBlur(5, p=0.5), T.RandomSolarize(128)]
    chains = {"colors": colors, "policies": [T.RandAugment(), T.TrivialAugmentWide()]}
    views = {
        name: {"count": 2, "transforms": dict(enumerate([T.RandomResizedCrop(12), *steps, T.Normalize()]))}
        for name, steps in chains.items()
    }
    return build_datamodule(directory, [T.Resize(18), T.MultiView(views)], **options)
