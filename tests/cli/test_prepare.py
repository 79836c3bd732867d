import shlex
import subprocess
import sys

import pytest

from ocldata.cli import main
from tests.support.prepared import (
    encode_image,
    generate_noise,
    read_split,
    write_files,
)


def test_commands_on_small_inputs_do_not_import_torch(tmp_path):
    script = """
import sys
from ocldata.cli import main
main(sys.argv[1:])
for command in ("index", "inspect", "verify"):
    main([command, sys.argv[-1] + "/folder/train"])
assert "torch" not in sys.modules
"""
    source = write_files(tmp_path / "in", {"a.png": encode_image(generate_noise(0))})
    arguments = ["prepare", "folder", "--source", str(source), "--output", str(tmp_path / "out")]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert list(read_split(tmp_path / "out/folder/train")) == ["a"]


def test_command_prints_training_command(tmp_path, capsys):
    prefix = tmp_path / "my data; $HOME"
    main(["prepare", "scenes", "--output", str(prefix), "--limit", "3"])
    summary, _, command = capsys.readouterr().out.splitlines()
    assert summary.endswith("generated scenes, not the real CLEVR (1 train, 1 val, 1 test).")
    assert shlex.split(command)[:5] == [f"DATASET_PREFIX={prefix}", "python", "-m", "ocldata.train", "+dataset=clevr"]
    with pytest.raises(SystemExit, match="already holds generated scenes"):
        main(["prepare", "clevr", "--output", str(prefix), "--source", str(write_files(tmp_path / "in", {"x": b""}))])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clever --output .", "Did you mean 'clevr"),
        ("folder --source .", "set DATASET_PREFIX"),
        ("folder --output .", "pass --source"),
        ("folder --output . --source nowhere", "nowhere does not exist"),
        ("folder --output . --source . --limit 0", "at least 1"),
        ("scenes", "their own prefix"),
    ],
)
def test_invalid_arguments_exit_with_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["prepare", *arguments.split()])
    assert list(tmp_path.iterdir()) == []


def test_layout_option_resolves_ambiguity_and_summary_is_printed(tmp_path, capsys):
    source = write_files(tmp_path / "in", dict.fromkeys(["bus/0.mp4", "bus/1.mp4", "train/0.mp4", "a.txt"], b"clip"))
    arguments = ["prepare", "folder", "--source", str(source), "--output", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"only classes: --layout '\{class\}'"):
        main(arguments)
    main([*arguments, "--layout", "{class}"])
    assert capsys.readouterr().out.splitlines()[1:4] == [
        "  train: 3 videos, 2 classes, 0 masks",
        "  classes: 'bus', 'train'",
        "  skipped: 1 files, such as 'a.txt'",
    ]
    with pytest.raises(SystemExit, match="with other options"):
        main([*arguments, "--layout", "."])
