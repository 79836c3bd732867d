import numpy as np
import pytest

from ocldata import load_datamodule
from ocldata.errors import MissingDataError
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    create_zip,
    encode_image,
    generate_noise,
    read_split,
    write_files,
)


def test_class_maps_are_stored_and_delivered_with_class_zero_as_an_object(tmp_path, monkeypatch):
    ids = np.uint8([[0, 255], [181, 0]]).repeat(112, axis=0).repeat(112, axis=1)
    image = encode_image(generate_noise(0, 224, 224, 3), "JPEG")
    masks = {f"{name}.png": encode_image(ids) for name in ("train2017/000000000009", "val2017/000000000139")}
    files = {"val2017.zip": create_zip({"val2017/000000000139.jpg": image})}
    with pytest.raises(MissingDataError, match=r"val2017/000000000139.png, from stuffthingmaps"):
        prepare_dataset("coco_stuff", tmp_path, source=write_files(tmp_path / "in", files))
    source = write_files(tmp_path / "in", {"stuffthingmaps_trainval2017.zip": create_zip(masks)})
    assert prepare_dataset("coco_stuff", tmp_path, source=source).counts == {"val": 1}
    sample = read_split(tmp_path / "coco_stuff/val")["139"]
    assert sample["image.jpg"] == image
    assert_arrays_equal(sample, {"stuffthings_mask": ids[..., None]})

    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    datamodule = load_datamodule("coco_stuff", ["dataset.num_workers=0"])
    assert list(datamodule.splits) == ["val", "test"]
    (batch,) = datamodule.test_dataloader()
    np.testing.assert_array_equal(batch["instance_mask"][0], [ids == 0, ids == 181])
    np.testing.assert_array_equal(batch["ignore_mask"][0], [ids == 255])
