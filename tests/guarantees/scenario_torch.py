"""Map-style datasets."""

import numpy as np
import torch
from datasets import Dataset

from ocldata import TorchDataModule
from ocldata.transforms import Filter


class NoisyDataset:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.rand(2) + self.rng.random(), index % 3


def write_data(directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "labels.jsonl").write_text("".join(f'{{"id": {n}, "label": {n % 7 // 5}}}\n' for n in range(21)))


def create_random_items(directory, **options):
    transforms = {"nonzero": Filter(bool, "label")}
    dataset, names = NoisyDataset(), ["noise", "label"]
    return TorchDataModule(dataset, dataset, field_names=names, fields=names, train_transforms=transforms, **options)


def create_hugging_face_balanced_on_join(directory, **options):
    dataset = Dataset.from_dict({"id": range(21)}).shuffle(seed=0)
    options |= {"joins": [{"path": directory / "labels.jsonl", "key": "id"}], "sampling_field": "label"}
    return TorchDataModule(dataset, dataset, sampling="balanced", **options)
