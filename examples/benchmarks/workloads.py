"""Each workload as ocldata runs it and as a peer does. `revisions` needs this to use only the public interface."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

import ocldata
from ocldata import transforms


@dataclass(frozen=True)
class Workload:
    """A shipped `config` on the shards of `dataset`.

    Args:
        members: What a peer reads. The first holds the pixels.
        steps: What a peer applies to uint8 images.
        get_transforms: From the datamodule to the transforms that replace its `train_transforms`.
        compose: A user's function from a decoded image to floats, which every loader runs as it is.
    """

    title: str
    dataset: str
    config: str | None
    members: tuple[str, ...]
    steps: Sequence[Callable] = field(default_factory=list)
    get_transforms: Callable[[Any], dict] | None = None
    compose: Callable | None = None

    def create_datamodule(self, shards: str | Path | None = None, **options: int | str) -> Any:
        shards = shards or Path(os.environ["DATASET_PREFIX"], self.dataset, "train")
        if self.config is None:
            return ocldata.WebdatasetDataModule(shards, collate="pad", **options)
        datamodule = ocldata.load_datamodule(self.config, [f"dataset.{key}={value}" for key, value in options.items()])
        datamodule.train_shards = shards
        if self.compose:
            datamodule.train_transforms = {"compose": transforms.SimpleTransform({"image": self.compose})}
        elif self.get_transforms:
            datamodule.train_transforms = self.get_transforms(datamodule)
        return datamodule


def get_random_crop_transforms(datamodule: Any) -> dict:
    return {**datamodule.train_transforms, "t10_resize": None, "t20_crop": transforms.RandomResizedCrop(224)}


def compose_steps(steps: list[Callable]) -> Callable:
    return v2.Compose([v2.ToImage(), *steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])])


CLEVR_STEPS = [v2.CenterCrop(192), v2.Resize(128)]
COCO_STEPS = [v2.Resize(224, InterpolationMode.BICUBIC), v2.CenterCrop(224), v2.RandomHorizontalFlip()]
CROP_STEPS = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
CLEVR, COCO = "clevr_with_masks", ("coco2017", "coco", ("image.jpg",))

WORKLOADS = {
    "clevr": Workload("CLEVR", CLEVR, "clevr", ("image.npy.gz",), CLEVR_STEPS),
    "clevr_png": Workload("CLEVR as PNGs", "clevr_png", "clevr", ("image.png",), CLEVR_STEPS),
    "clevr_masks": Workload(
        "CLEVR with masks", CLEVR, "clevr", ("image.npy.gz", "mask.npy.gz"), CLEVR_STEPS, lambda d: d.eval_transforms
    ),
    "clevr6": Workload("CLEVR6, which filters", CLEVR, "clevr6", ("image.npy.gz", "visibility.npy.gz"), CLEVR_STEPS),
    "coco": Workload("COCO", *COCO, COCO_STEPS),
    "coco_random_crop": Workload("COCO, random resized crop", *COCO, CROP_STEPS, get_random_crop_transforms),
    "coco_torchvision": Workload("COCO, torchvision `Compose`", *COCO, compose=compose_steps(COCO_STEPS)),
    "coco_torchvision_crop": Workload("The same with a random crop", *COCO, compose=compose_steps(CROP_STEPS)),
    "movi_frames": Workload("MOVi frames", "movi_c", "movi_c_image", ("video.npy.gz",)),
    "tokens": Workload("Tokens, padded", "tokens", None, ("input_ids.npy", "label.cls")),
}
