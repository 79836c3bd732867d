import gzip
import io
import tarfile

import numpy as np

from ocldata.prepare.scenes import generate_scene, write_scenes

CLEVR_FIELDS = {
    "image": ("uint8", (240, 320, 3)),
    "mask": ("uint8", (11, 240, 320, 1)),
    "pixel_coords": ("float32", (11, 3)),
    **dict.fromkeys(["x", "y", "z", "rotation", "visibility"], ("float32", (11,))),
    **dict.fromkeys(["size", "material", "shape", "color"], ("uint8", (11,))),
}


def test_shards_hold_clevr_records_with_unique_keys(tmp_path):
    write_scenes(tmp_path, {"train": 3, "val": 2, "test": 1})
    samples = {}
    for shard in tmp_path.glob("*/shard-000000.tar"):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, field = member.name.removesuffix(".npy.gz").split(".")
                samples.setdefault(key, {})[field] = np.load(
                    io.BytesIO(gzip.decompress(tar.extractfile(member).read()))
                )
    assert len({sample["image"].tobytes() for sample in samples.values()}) == 6
    for sample in samples.values():
        assert {field: (values.dtype.name, values.shape) for field, values in sample.items()} == CLEVR_FIELDS


def test_seed_determines_shard_bytes(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        write_scenes(tmp_path / name, {"val": 2}, seed=seed)
    a, b, c = ((tmp_path / name / "val/shard-000000.tar").read_bytes() for name in "abc")
    assert a == b != c


def test_masks_partition_pixels_and_match_image_and_record():
    counts = set()
    for number in range(40):
        sample = generate_scene("train", number)
        masks = sample["mask.npy.gz"][..., 0]
        assert (masks.sum(axis=0) == 255).all()
        assert np.array_equal(masks.any(axis=(1, 2)), sample["visibility.npy.gz"])
        counts.add(int(sample["visibility.npy.gz"].sum()) - 1)
        red, _, blue = sample["image.npy.gz"].transpose(2, 0, 1)
        assert (red != blue)[masks[0] > 0].mean() < 0.01  # The floor is gray, but for the objects' soft outlines.
    assert counts == set(range(3, 11))
