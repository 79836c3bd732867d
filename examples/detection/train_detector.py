"""Train a small Faster R-CNN from torchvision on random crops of shards in COCO's layout.

python examples/detection/train_detector.py [--steps 20]  # on generated rectangles
python examples/detection/train_detector.py --shards "$DATASET_PREFIX/coco2017/train" --size 256
"""

import argparse
import tempfile
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.collate import Pad
from ocldata.prepare import ShardWriter

CLASS_COUNT = 91  # COCO's category ids. 0 is the background.
BOXES, CATEGORIES = "instance_bbox", "instance_category"


def write_rectangles(output_directory: Path, sample_count: int = 64) -> str:
    """Write images of up to four rectangles, whose category is their color: red, green or blue."""
    rng = np.random.default_rng(0)
    with ShardWriter(output_directory) as writer:
        for index in range(sample_count):
            image, count = rng.integers(64, size=(120, 160, 3), dtype=np.uint8), rng.integers(5)
            boxes, categories = rng.integers((0, 0, 15, 15), (120, 80, 40, 40), (count, 4)), rng.integers(1, 4, count)
            for (x, y, width, height), category in zip(boxes, categories, strict=True):
                image[y : y + height, x : x + width, category - 1] = 255
            arrays = {"image.npy": image, f"{BOXES}.npy": np.float32(boxes), f"{CATEGORIES}.npy": categories}
            writer.write({"__key__": str(index)} | arrays)
    return str(output_directory)


def create_datamodule(shards: str, size: int) -> WebdatasetDataModule:
    transforms = {
        "t05_instances": T.CocoInstances(masks=None),
        "t10_crop": T.RandomResizedCrop(size, scale=(0.3, 1), boxes=BOXES),
        "t20_flip": T.RandomHorizontalFlip(boxes=BOXES),
        # Faster R-CNN refuses the boxes without area that a crop leaves.
        "t30_remove_empty": T.RemoveEmptyInstances(boxes=BOXES, fields=CATEGORIES),
        "t90_normalize": T.Normalize(mean=0, std=1),  # The model subtracts the mean.
    }
    return WebdatasetDataModule(shards, batch_size=4, train_transforms=transforms, collate=Pad(lengths=BOXES), seed=0)


def create_model(size: int) -> FasterRCNN:
    layers = [Conv2dNormActivation(*widths, stride=2) for widths in [(3, 16), (16, 32), (32, 32)]]
    backbone = torch.nn.Sequential(*layers)
    backbone.out_channels = 32
    return FasterRCNN(
        backbone,
        CLASS_COUNT,
        min_size=size,
        max_size=size,
        rpn_anchor_generator=AnchorGenerator(((size // 8, size // 4, size // 2),)),
        rpn_post_nms_top_n_train=64,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=3, sampling_ratio=2),
        box_batch_size_per_image=32,
    )


def list_targets(batch: dict) -> list[dict[str, torch.Tensor]]:
    """Return each image's instances without the collate's padding."""
    rows = zip(batch[BOXES], batch[CATEGORIES].long(), batch[f"{BOXES}_length"].tolist(), strict=True)
    return [{"boxes": boxes[:count], "labels": labels[:count]} for boxes, labels, count in rows]


def train_detector(shards: str, size: int, steps: int) -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    datamodule, model = create_datamodule(shards, size), create_model(size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches = chain.from_iterable(repeat(datamodule.train_dataloader(device)))
    for step, batch in enumerate(islice(batches, steps)):
        loss = sum(model(list(batch["image"]), list_targets(batch)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    datamodule.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", help="by default, rectangles are generated")
    parser.add_argument("--size", type=int, default=96, help="the side of a crop")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        train_detector(arguments.shards or write_rectangles(Path(temporary_directory)), arguments.size, arguments.steps)
