"""Transforms and a collate function as users write them. All arithmetic is exact on any CPU."""

import random
from itertools import pairwise

import numpy as np
import torch

import ocldata
from ocldata import transforms as T


def draw_from_global_generators():
    return np.array([random.getrandbits(30), np.random.randint(2**30), torch.randint(2**30, ()).item()])


def add_draws(sample):
    return sample | {"draws": draw_from_global_generators()}


def add_batch_draws(batch):
    return batch | {"batch_draws": torch.from_numpy(draw_from_global_generators())}


def add_noise_in_place(image):
    image ^= np.random.randint(0, 4, image.shape, np.uint8)
    return image


def permute_rows(tensor):
    return tensor[torch.randperm(len(tensor))]


def collate_with_draws(samples):
    return add_batch_draws(ocldata.collate_with_batch_size(random.sample(samples, len(samples))))


@T.pure
def invert_image(image):
    return 255 - image


def reject_label_four(label):
    if label == 4:
        raise ValueError("label is 4")
    return label


def is_even(label):
    return label % 2 == 0


def has_even_first_element(array):
    return array.flat[0] % 2 == 0


class StoreSeed(T.Step):
    fields = ("label",)
    random = True

    def apply(self, sample, seed):
        return add_draws(sample) | {"seed": str(seed)}


class WithPrevious(T.Transform):
    fields = ("image",)

    def __call__(self, samples):
        for previous, sample in pairwise(samples):
            yield sample | {"previous_image": previous["image"], "stream_draws": draw_from_global_generators()}


class RepeatBatches(T.Transform):
    fields = ("image",)
    is_batch_transform = True

    def __call__(self, batches):
        for batch in batches:
            yield add_batch_draws(batch)
            yield add_batch_draws(batch)
