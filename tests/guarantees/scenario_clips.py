"""Random windows of clips that are stored as numbered frames."""

from ocldata import WebdatasetDataModule
from ocldata.transforms import DecodeRandomWindow
from tests.support.clips import create_clip_members
from tests.support.tars import write_shards


def write_data(directory):
    write_shards(directory, [10, 13], lambda clip: create_clip_members(clip, range(4 + clip % 3)))


def create_windows(directory, **options):
    transforms = {"a": DecodeRandomWindow(2, "video", aligned_fields=["mask", "boxes"])}
    return WebdatasetDataModule(
        directory,
        directory,
        train_transforms=transforms,
        eval_transforms=transforms,
        decode={"mask": "labels"},
        **options,
    )
