import json
import os
import subprocess
import sys
from functools import partial

import pytest

import ocldata
from ocldata.cli import main
from ocldata.errors import ConfigError
from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    encode_image,
    generate_noise,
    list_visible_names,
    read_shard_bytes,
    write_files,
)


def test_only_an_unmodified_subset_is_replaced(tmp_path):
    source = write_files(tmp_path / "in", {f"{number}.mp4": b"clip" for number in range(12)})
    prepare = partial(prepare_dataset, "folder", tmp_path / "out", source=source)
    assert not prepare(limit=3).complete
    assert json.loads((tmp_path / "out/folder/prepared.json").read_text())["complete"] is False

    user_file = write_files(tmp_path / "out/folder", {"train/notes.txt": b"mine"}) / "train/notes.txt"
    with pytest.raises(ConfigError, match=r"only a part of folder .* its files have changed"):
        prepare()
    user_file.unlink()

    whole = prepare()
    assert (whole.complete, whole.counts) == (True, {"train": 10, "val": 2})
    written_at = (tmp_path / "out/folder/train/shard-000000.tar").stat().st_mtime_ns
    assert prepare() == prepare(limit=3) == whole
    write_files(source, {"new.mp4": b"clip"})
    with pytest.raises(ConfigError, match="another source, or one that has changed"):
        prepare()
    assert (tmp_path / "out/folder/train/shard-000000.tar").stat().st_mtime_ns == written_at
    assert os.listdir(tmp_path / "out") == ["folder"]  # noqa: PTH208


def test_subset_loads_with_warning(tmp_path, monkeypatch, caplog):
    source = write_files(
        tmp_path / "in", {f"{number}.png": encode_image(generate_noise(number)) for number in range(9)}
    )
    prepare_dataset("folder", tmp_path, source=source, limit=3)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    datamodule = ocldata.load_datamodule("folder", ["dataset.batch_size=2", "dataset.num_workers=0"])
    assert [batch["image"].shape for batch in datamodule.train_dataloader()] == [(2, 3, 128, 128)]
    assert "holds only a part of folder (2 train, 1 val)" in caplog.text


def test_killed_run_leaves_no_visible_output_and_can_be_repeated(tmp_path):
    source = write_files(tmp_path / "in", {f"{number}.mp4": b"clip" for number in range(9)})
    os.mkfifo(source / "8z.mp4")  # The run stops at this file, with shards open.
    arguments = ["prepare", "folder", "--source", str(source), "--output", str(tmp_path / "out"), "--workers", "0"]
    with subprocess.Popen([sys.executable, "-m", "ocldata", *arguments]) as process, (source / "8z.mp4").open("wb"):
        process.kill()
    assert list((tmp_path / "out").rglob("shard-*.partial")) and not list((tmp_path / "out").rglob("*.tar"))
    assert list_visible_names(tmp_path / "out") == []
    (source / "8z.mp4").unlink()
    main(arguments)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["folder"]
    prepare_dataset("folder", tmp_path / "clean", source=source)
    assert read_shard_bytes(tmp_path / "out") == read_shard_bytes(tmp_path / "clean")
