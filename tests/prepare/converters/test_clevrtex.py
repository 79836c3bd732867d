import json

import numpy as np
import pytest

from ocldata import load_datamodule
from ocldata.cli import main as run_cli
from ocldata.errors import MissingDataError
from ocldata.prepare.converters import clevrtex
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    assert_arrays_equal,
    encode_image,
    encode_palette_png,
    generate_noise,
    read_shard_bytes,
    read_split,
    write_files,
)
from tests.support.tars import write_tar


def create_scene_files(variant, numbers, size=(6, 8)):
    files = {}
    for number in numbers:
        stem = f"clevrtex_{variant}/{number // 5}/CLEVRTEX_{variant}_{number:06}"
        files[f"{stem}.png"] = encode_image(generate_noise(number, *size, 4))
        files[f"{stem}_flat.png"] = encode_palette_png(generate_noise(number, *size) % 11)
        files[f"{stem}_albedo.png"] = b""
        files[f"{stem}.json"] = json.dumps({"image_index": number}).encode()
    return files


def list_split_numbers(directory):
    return [list(map(int, read_split(directory / split))) for split in ("test", "val", "train")]


def test_parts_are_split_by_number(server, tmp_path, monkeypatch):
    for part in range(5):
        members = create_scene_files("full", range(5 * part, 5 * part + 5)).items()
        write_tar(server.directory / f"clevrtex_full_part{part + 1}.tar.gz", list(members), mode="w:gz")
    monkeypatch.setattr(clevrtex, "BASE_URL", server.url)
    assert not prepare_dataset("clevrtex", tmp_path / "a").complete
    assert list_split_numbers(tmp_path / "a/clevrtex") == [[0, 1], [2, 3, 4], [*range(5, 25)]]
    sample = read_split(tmp_path / "a/clevrtex/val")["3"]
    assert (sample["image.png"], sample["scene"]) == (encode_image(generate_noise(3, 6, 8, 4)), {"image_index": 3})
    assert_arrays_equal(sample, {"mask": generate_noise(3, 6, 8, 1) % 11})

    source = write_files(tmp_path / "in", create_scene_files("full", range(25)) | create_scene_files("camo", range(3)))
    prepare_dataset("clevrtex", tmp_path / "b", source=source)
    assert read_shard_bytes(tmp_path / "a") == read_shard_bytes(tmp_path / "b")

    (server.directory / "clevrtex_full_part3.tar.gz").unlink()
    prepare_dataset("clevrtex", tmp_path / "gap", source=server.directory)
    assert list_split_numbers(tmp_path / "gap/clevrtex")[:2] == [[0, 1], [2, 3, 4]]
    (source / "clevrtex_camo/0/CLEVRTEX_camo_000001_flat.png").unlink()
    with pytest.raises(MissingDataError, match=r"no CLEVRTEX_camo_000001_flat\.png"):
        prepare_dataset("clevrtex_camo", tmp_path, source=source)


def test_published_split_sizes():
    assert clevrtex.get_split_sizes("full") == {"train": 40_000, "val": 5_000, "test": 5_000}
    assert clevrtex.get_split_sizes("outd") == {"test": 10_000}


def test_out_of_distribution_variant_is_a_test_set(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    source = write_files(tmp_path / "in", create_scene_files("outd", range(2), (240, 320)))
    run_cli(["prepare", "clevrtex_outd", "--source", str(source)])
    assert "+dataset=clevrtex_outd mode=test" in capsys.readouterr().out
    (batch,) = load_datamodule("clevrtex_outd", ["dataset.num_workers=0"]).test_dataloader()
    assert (batch["image"].shape, batch["mask"].shape) == ((2, 3, 128, 128), (2, 11, 128, 128))
    indices = np.int64((np.arange(128) + 0.5) * 1.5)
    expected = (generate_noise(1, 240, 320) % 11)[24 + indices][:, 64 + indices]
    np.testing.assert_array_equal(batch["mask"][1].argmax(dim=0), expected)
