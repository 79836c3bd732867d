"""Weighted, balanced and bucketed sampling, and packing."""

import numpy as np

from ocldata import ArrowDataModule, MixedDataModule, WebdatasetDataModule
from ocldata.transforms import Map, PackSequences, RandomCrop
from tests.support.batches import create_image
from tests.support.tables import write_table
from tests.support.tars import write_shards


def write_data(directory):
    def make_members(number):
        return {"image.npy": create_image(number), "weight.json": number % 5, "label.txt": "ab"[number % 7 == 0]}

    write_shards(directory / "shards", [10, 13], make_members)
    write_table(directory / "text.arrow", {"text": [str(7**number) for number in range(40)]})


def tokenize(sample):
    return {"__key__": sample["__key__"], "tokens": list(sample["text"].encode())}


def add_noise(sample):
    return sample | {"noise": np.random.rand()}


def create_weighted(directory, sampling="weighted", sampling_field="weight", **options):
    options |= {"sampling": sampling, "sampling_field": sampling_field}
    return WebdatasetDataModule(directory / "shards", train_transforms={"a": RandomCrop(8)}, **options)


def create_balanced_mixture(directory, **options):
    datasets = {"a": create_weighted(directory, "balanced", "label"), "b": create_weighted(directory, "shuffle")}
    return MixedDataModule(datasets, **options)


def create_bucketed(directory, **options):
    options |= {"train_transforms": {"a": Map(tokenize, "text", pure=True)}, "collate": "pad"}
    return ArrowDataModule(directory / "text.arrow", sampling="bucketed", sampling_field="tokens", **options)


def create_packed(directory, **options):
    transforms = {"a": Map(tokenize, "text", pure=True), "b": PackSequences("tokens", 36), "c": Map(add_noise)}
    path = directory / "text.arrow"
    return ArrowDataModule(path, path, train_transforms=transforms, eval_transforms=transforms, **options)
