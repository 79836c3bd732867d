import json

import numpy as np
import pytest

import ocldata
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import encode_image, generate_noise, write_files


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("training_id", "expected_channels"), [(np.uint8(255), [0, 1]), (np.uint8(2), [0]), (np.uint16(300), [0, 255])]
)
def test_all_masks_determine_the_meaning_of_255(tmp_path, monkeypatch, training_id, expected_channels, is_recorded):
    ids = np.zeros((8, 8), np.uint8)
    ids[4:] = 255
    files = {f"images/{split}/0.png": encode_image(generate_noise(0, 8, 8, 3)) for split in ("train", "val")}
    files |= {"masks/train/0.png": encode_image(np.full((8, 8), training_id)), "masks/val/0.png": encode_image(ids)}
    prepare_dataset("folder", tmp_path, source=write_files(tmp_path / "in", files))
    if not is_recorded:  # As version 0.1.0 wrote it.
        manifest = json.loads((tmp_path / "folder/prepared.json").read_text())
        del manifest["mask_encoding"]
        write_files(tmp_path, {"folder/prepared.json": manifest})
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    (batch,) = ocldata.load_datamodule("folder", ["dataset.num_workers=0"]).val_dataloader()
    areas = batch["mask"][0].sum(dim=(1, 2)).tolist()
    assert {channel: area for channel, area in enumerate(areas) if area} == dict.fromkeys(expected_channels, 64 * 128)
