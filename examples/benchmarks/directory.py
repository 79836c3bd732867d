"""Images per second from a directory of COCO's JPEGs, beside torchvision's `ImageFolder` under a DataLoader."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import ocldata.transforms
from ocldata import DirectoryDataModule

from .harness import Options, Row, measure_in_turns, time_loader
from .shards import read_jpegs

ROUNDS = 2
STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# Both libraries have these names.
CHAINS: dict[str, Callable[[Any], list]] = {
    "Resize, centre crop, flip": lambda T: [T.Resize(256), T.CenterCrop(224), T.RandomHorizontalFlip()],
    "Random resized crop, flip": lambda T: [T.RandomResizedCrop(224), T.RandomHorizontalFlip()],
}


def write_class_directories(options: Options, factor: float = 1) -> Path:
    for index, jpeg in enumerate(read_jpegs(options, factor)):
        (directory := options.root / f"jpegs/class{index % 8}").mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(jpeg)
    return options.root / "jpegs"


def create_image_folder(directory: Path, chain: str) -> datasets.ImageFolder:
    steps = [*CHAINS[chain](transforms), transforms.ToTensor(), transforms.Normalize(**STATISTICS)]
    return datasets.ImageFolder(directory, transforms.Compose(steps))


def measure_rows(options: Options) -> Iterator[Row]:
    directory = write_class_directories(options)

    def create_datamodule(chain: str) -> DirectoryDataModule:
        steps = [*CHAINS[chain](ocldata.transforms), ocldata.transforms.Normalize(**STATISTICS)]
        named = {f"t{index}": step for index, step in enumerate(steps)}
        return DirectoryDataModule(
            train_directory=directory, train_transforms=named, fields=["label"], **options.batching
        )

    def create_peer(chain: str) -> DataLoader:
        return DataLoader(create_image_folder(directory, chain), shuffle=True, drop_last=True, **options.peer_batching)

    for chain in CHAINS:
        creators = partial(create_datamodule, chain), partial(create_peer, chain)
        own, peer = measure_in_turns(options.rounds, *(partial(time_loader, one, options.seconds) for one in creators))
        yield {
            "Chain": chain,
            "First epoch": own.first_rate,
            "`ImageFolder`, first": peer.first_rate,
            "Later epochs": own.later_rate,
            "`ImageFolder`, later": peer.later_rate,
        }
