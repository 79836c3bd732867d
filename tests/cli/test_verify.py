"""`ocldata verify`."""

import pickle

import pytest

from ocldata.cli import main
from tests.support.commands import write_config
from tests.support.tars import write_shards, write_tar


def run_verify(capsys, *arguments):
    try:
        main(["verify", *map(str, arguments)])
    except SystemExit as exit:
        return exit.code, capsys.readouterr().out.splitlines()
    return 0, capsys.readouterr().out.splitlines()


def test_valid_shards(tmp_path, capsys):
    write_shards(tmp_path, [70, 0, 3])
    summary = "Checked 73 samples. Bad samples: 0. Unreadable shards: 0."
    assert run_verify(capsys, tmp_path, "--workers", 4) == (0, [summary])
    assert "no samples" in run_verify(capsys, tmp_path / "shard-000001.tar")[0]


@pytest.mark.parametrize("min_forked_bytes", [0, 2**25], ids=["processes", "threads"])
def test_every_bad_sample_and_shard_is_listed(tmp_path, capsys, monkeypatch, min_forked_bytes):
    monkeypatch.setattr("ocldata.cli.reports.verification._MIN_FORKED_BYTES", min_forked_bytes)
    write_shards(tmp_path, [2, 5, 2], lambda number: {"number.cls": "x" if number in (3, 4, 8) else number})
    cut = tmp_path / "shard-000000.tar"
    cut.write_bytes(cut.read_bytes()[:1024])
    status, lines = run_verify(capsys, tmp_path, "--workers", 2)
    expected = ["000.tar is cut short", "001.tar, key '3'", "001.tar, key '4'", "002.tar, key '8'", "Bad samples: 3"]
    assert status == 1
    assert all(text in line for text, line in zip(expected, lines, strict=True))


def test_small_shards_are_checked_together_and_large_ones_in_parts(tmp_path, capsys, cache_dir):
    write_shards(tmp_path, [1] * 30)
    write_tar(tmp_path / "shard-000015b.tar", [(f"{number}.bin", bytes(2**18)) for number in range(5)])
    assert run_verify(capsys, tmp_path, "--workers", 2) == (
        0,
        ["Checked 35 samples. Bad samples: 0. Unreadable shards: 0."],
    )
    assert len(list(cache_dir.glob("indexes/*.split"))) < 5


def test_pickles_require_allow_pickle(tmp_path, capsys):
    write_tar(tmp_path / "a.tar", [("0.pkl", pickle.dumps(1))])
    status, lines = run_verify(capsys, tmp_path)
    assert status == 1 and "allow_pickle" in lines[0]
    assert run_verify(capsys, tmp_path, "--allow-pickle")[0] == 0


@pytest.mark.parametrize(("overrides", "status"), [([], 1), (["dataset.decode={image:bytes}"], 0)])
def test_a_configured_dataset(tmp_path, capsys, monkeypatch, overrides, status):
    for first, split in enumerate(("train", "val", "test")):
        write_shards(tmp_path / "coco2017" / split, [1], lambda _: {"image.jpg": b"broken"}, first)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    code, lines = run_verify(capsys, "+dataset=coco", *overrides)
    assert (code, len(lines)) == (status, 1 + 3 * status)


def test_a_dataset_without_shards(capsys):
    status, lines = run_verify(capsys, "+dataset=dummy")
    assert status == 0 and "Bad samples: 0" in lines[0]


def test_joined_shards_are_checked(tmp_path, capsys):
    shards = write_shards(tmp_path / "main", [4])
    side = write_shards(tmp_path / "side", [4], lambda number: {"label.cls": "x" if number == 2 else number})
    status, lines = run_verify(capsys, *write_config(tmp_path, train_shards=shards, joins=[{"path": side}]))
    assert status == 1
    assert "key '2': field 'label' cannot be decoded" in lines[0]
    assert lines[1:] == ["Checked 4 samples. Bad samples: 1. Unreadable shards: 0."]
