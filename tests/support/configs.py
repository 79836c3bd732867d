"""Helpers for tests of config composition."""

import textwrap

FLIP = "ocldata.transforms.RandomHorizontalFlip"


def write_yaml(directory, name, text):
    path = directory / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def load_first_batch(datamodule, split="train"):
    try:
        return next(iter(getattr(datamodule, f"{split}_dataloader")()))
    finally:
        datamodule.close()
