"""Field names, keys and paths stay text."""

import logging
import os
import shlex

import pytest

from ocldata.errors import DataError
from ocldata.sources.shards import ShardSource
from ocldata.terminal import escape_control_characters
from tests.support.commands import run_command
from tests.support.tars import write_tar

TEXT = "a\x1b]0;b\x07\x9b\r\u202e\udcff"
ESCAPED = r"a\x1b]0;b\x07\x9b\r\u202e\udcff"


def test_errors_and_logs_are_escaped(caplog):
    assert escape_control_characters("é 漢\t\\x\n") == "é 漢\t\\x\n"
    assert str(DataError(TEXT)) == ESCAPED
    logging.getLogger("ocldata.any.module").warning("100%% %s", TEXT)
    logging.getLogger("another.library").warning("\x1b[1m")
    assert caplog.messages == [f"100% {ESCAPED}", "\x1b[1m"]


def test_command_output_is_escaped(tmp_path, capsys):
    shard = write_tar(tmp_path / TEXT / "a.tar", [(f"{TEXT}.{TEXT}.cls", b"x"), (f"0.{TEXT}\nb.txt", "x")])
    output = run_command(capsys, "inspect", shard) + run_command(capsys, "index", shard)
    with pytest.raises(SystemExit):
        run_command(capsys, "verify", shard)
    output += capsys.readouterr().out
    assert output.replace("\n", "").isprintable() and output.count(ESCAPED) >= 5


def test_a_suggested_command_quotes_its_path(tmp_path):
    os.mkfifo(path := tmp_path / "it's $(x).tar")
    with pytest.raises(DataError) as caught:
        ShardSource(path)
    (argument,) = shlex.split(str(caught.value).partition("as a command: ")[2].removesuffix("."))
    assert shlex.split(argument) == ["pipe:cat", str(path)]
