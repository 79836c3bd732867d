"""Follow each page as a reader does: run its blocks in order, in a directory that holds only the example data.

A `yaml` block is saved under the path in its first line, and loaded for one batch. An `output` block must be part of
what the block before it printed.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
from hydra.core.config_store import ConfigStore

import ocldata
from ocldata import cli, collate, train
from ocldata.config import registry
from ocldata.sampling.batch_sampler import SAMPLERS
from tests.support.manual import PAGES, ROOT, list_code_blocks

EXCLUDED_BLOCKS = {
    "make demo": "installs packages, and runs this suite",
    "pip install .": "installs packages; .ci/check-install does so",
    "ocldata prepare coco": "downloads COCO and pretrained encoders",
    "aws s3 sync": "needs a bucket",
    "trainer=slurm": "needs a SLURM cluster with GPUs",
    "_preprocessing_cater": "needs OCLF's own configs",
}
"""By a text that the block contains. The training commands in these blocks are still composed."""

TRAIN_COMMAND = ["python", "-m", "ocldata.train"]


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The globals of a page's Python blocks. Their registrations and `export`s are undone afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual_page", module := ModuleType("manual_page"))
    exec(list_code_blocks("docs/guides/own-data.md")[0].code, {})
    with (
        patch.dict(os.environ),
        patch.dict(SAMPLERS),
        patch.dict(collate._COLLATES),
        patch.dict(registry._DATAMODULES),
        patch.dict(ConfigStore.instance().repo["dataset"]),
    ):
        yield vars(module)


def split_commands(code):
    lines = code.replace("\\\n", " ").replace("$PWD", str(Path.cwd())).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_command(words, request):
    match words:
        case ["export", assignment]:
            os.environ.update([assignment.split("=", 1)])
        case ["ocldata", *arguments]:
            cli.main(arguments)
        case ["python", "-m", "ocldata.train", *arguments] if "trainer=ddp_cpu" not in arguments:
            train.main(arguments)
        case ["python", *arguments]:
            request.getfixturevalue("warm_subprocesses")
            subprocess.run([sys.executable, *arguments], check=True)
        case _:
            pytest.fail(f"Cannot run {shlex.join(words)!r}. Add its block to EXCLUDED_BLOCKS, with the reason.")


def load_config(code):
    path = Path(code.partition("\n")[0].removeprefix("# "))
    assert path.parent == Path("my_conf/dataset"), "the first line must be '# my_conf/dataset/NAME.yaml'"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)
    datamodule = ocldata.load_datamodule(path.stem, config_dir="my_conf")
    for split in datamodule.splits:
        assert next(iter(getattr(datamodule, f"{split}_dataloader")()))["batch_size"] > 0
    datamodule.close()


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page)])
def test_code_blocks_run_in_order(page, namespace, capsys, request):
    for language, code, line_number in list_code_blocks(page):
        printed = capsys.readouterr().out
        if any(text in code for text in EXCLUDED_BLOCKS):
            for words in split_commands(code) if language == "bash" else ():
                if words[:3] == TRAIN_COMMAND:
                    train.main([*words[3:], "--cfg", "job"])
        elif language == "python":
            exec(compile("\n" * line_number + code, ROOT / page, "exec"), namespace)
        elif language == "yaml":
            load_config(code)
        elif language == "bash":
            for words in split_commands(code):
                run_command(words, request)
        elif language == "output":
            assert code in printed, f"{page}:{line_number} differs from:\n{printed}"
        else:
            assert language == "text", f"{page}:{line_number} has the unknown language {language!r}"


@pytest.mark.parametrize("text", EXCLUDED_BLOCKS)
def test_each_exclusion_matches_one_block(text):
    assert sum(text in block.code for page in PAGES for block in list_code_blocks(page)) == 1
