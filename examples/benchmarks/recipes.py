"""Samples per second of later epochs of COCO, beside the fastest library that has the recipe's steps.

Both loaders start from decoded images (ocldata's cache, a list for the peer) and deliver float32 batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import albumentations as A
import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from ocldata import transforms as T

from .harness import Options, Row, close_loader, measure_in_turns, measure_rate
from .shards import read_jpegs
from .workloads import WORKLOADS

ROUNDS = 2
VIEWS = {"global_views": (2, 224, (0.4, 1.0)), "local_views": (6, 96, (0.05, 0.4))}
"""The count, size and area range of each kind of view in `multi_crop`."""


def create_chain(size: int, scale: tuple[float, float], *steps: T.Transform) -> dict[str, T.Transform]:
    chain = [T.RandomResizedCrop(size, scale), T.RandomHorizontalFlip(), *steps, T.Normalize()]
    return {f"t{index}": step for index, step in enumerate(chain)}


def create_transforms(recipe: str) -> dict[str, T.Transform]:
    if recipe == "jitter":
        return create_chain(224, (0.08, 1), T.ColorJitter(0.4, 0.4, 0.4, 0.1))
    if recipe == "rand_augment":
        return create_chain(224, (0.08, 1), T.RandAugment()) | {"t9": T.RandomErasing(0.25)}
    steps = T.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), T.RandomGrayscale(0.2), T.GaussianBlur(9, p=0.5)
    views = {
        name: {"count": count, "transforms": create_chain(*crop, *steps)} for name, (count, *crop) in VIEWS.items()
    }
    return {"views": T.MultiView(views)}


def create_torchvision_views(_recipe: str) -> list[Callable]:
    """PIL images are torchvision's fastest input for RandAugment."""
    augment = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment()]
    convert = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5], inplace=True)]
    return [v2.Compose([Image.fromarray, *augment, *convert, v2.RandomErasing(0.25, inplace=True)])]


def create_albumentations_views(recipe: str) -> list[Callable]:
    if recipe == "jitter":
        crops, steps = [(1, 224, (0.08, 1.0))], [A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1)]
    else:
        crops = list(VIEWS.values())
        steps = [A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), A.ToGray(p=0.2), A.GaussianBlur((9, 9), (0.1, 2), p=0.5)]
    views = []
    for count, size, scale in crops:
        chain = [A.RandomResizedCrop((size, size), scale), A.HorizontalFlip(), *steps, A.Normalize(0.5, 0.5)]
        views += [partial(apply_albumentations, A.Compose(chain))] * count
    return views


def apply_albumentations(chain: Callable, image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(chain(image=image)["image"]).movedim(-1, 0)


@dataclass
class PeerDataset(torch.utils.data.Dataset):
    images: list[np.ndarray]
    views: list[Callable]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return [view(self.images[index]) for view in self.views]


RECIPES = {
    "jitter": ("Crop, flip, `ColorJitter`", "albumentations"),
    "multi_crop": ("Eight DINO views", "albumentations"),
    "rand_augment": ("Crop, flip, `RandAugment`, `RandomErasing`", "torchvision"),
}


def measure_rows(options: Options) -> Iterator[Row]:
    cv2.setNumThreads(0)
    images = list(map(simplejpeg.decode_jpeg, read_jpegs(options)))
    for recipe in options.select_rows({name: name for name in RECIPES}):
        title, library = RECIPES[recipe]
        views = (create_torchvision_views if library == "torchvision" else create_albumentations_views)(recipe)
        peer = DataLoader(PeerDataset(images, views), shuffle=True, **options.peer_batching)
        datamodule = WORKLOADS["coco"].create_datamodule(**options.batching)
        datamodule.train_transforms = create_transforms(recipe)
        measurements = [partial(measure_rate, loader) for loader in (peer, datamodule.train_dataloader())]
        measure_in_turns(1, *measurements)  # Starts the workers and fills the cache.
        peer_rate, rate = measure_in_turns(options.rounds, *measurements)
        close_loader(peer)
        close_loader(datamodule)
        yield {"Recipe": title, "ocldata": rate, "Peer": peer_rate, "Library": library, "Ratio": rate / peer_rate}
