"""The commands on clips that are stored as numbered frames."""

import pytest

from tests.support.clips import create_clip_members
from tests.support.commands import create_step_config, run_command, split_rows, write_config
from tests.support.tars import write_shards


def test_inspect_gives_one_row_per_sequence(tmp_path, capsys):
    write_shards(tmp_path, [2], lambda clip: create_clip_members(clip, range(3 + 40 * clip)))
    rows = {row[0]: row[1:] for row in split_rows(run_command(capsys, "inspect", tmp_path))}
    assert rows["video.N"][:2] + rows["video.N"][-2:] == ["uint8", "[3..43, 12, 16, 3]", "46 frames", "video.N.png"]
    assert "video.0" not in rows and "boxes" in rows


def test_verify_decodes_every_frame(tmp_path, capsys):
    write_shards(tmp_path, [3], lambda clip: create_clip_members(clip, range(9)) | {f"video.{clip * 4}.png": b""})
    write_shards(tmp_path / "valid", [2], lambda clip: create_clip_members(clip, range(3 + clip)))
    assert "Checked 2 samples. Bad samples: 0." in run_command(capsys, "verify", tmp_path / "valid")
    with pytest.raises(SystemExit):
        run_command(capsys, "verify", tmp_path)
    output = capsys.readouterr().out
    assert all(f"key '{clip}': field 'video.{clip * 4}' cannot be decoded" in output for clip in range(3))


def test_a_dataset_is_previewed_inspected_and_verified(tmp_path, capsys):
    shards = write_shards(tmp_path / "shards", [2], lambda clip: create_clip_members(clip, range(5)))
    window = create_step_config(
        "DecodeRandomWindow", n_consecutive_frames=3, fields=["video"], aligned_fields=["mask", "boxes"]
    )
    config = write_config(
        tmp_path, train_shards=shards, train_transforms={"a": window}, decode={"mask": "labels"}, batch_size=2
    )
    assert "with video, mask, boxes" in run_command(capsys, "preview", *config, "--output", tmp_path / "sheet.png")
    assert "Read: boxes, mask, video\n" in run_command(capsys, "inspect", *config)
    assert "Bad samples: 0." in run_command(capsys, "verify", *config)
