"""Credentials in a config or an override reach the server, and nothing that a run prints or saves."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

from ocldata import load_datamodule
from ocldata.config import make_datamodule
from ocldata.errors import ConfigError
from ocldata.prepare.remote import download_file
from ocldata.train import main
from tests.support.servers import serve
from tests.support.tars import write_shards
from tests.support.training import REPOSITORY_ROOT, TINY_RUN, MeanModel, train_mean_model

SECRET = "s3cr3t"
URL = f"http://me:{SECRET}@127.0.0.1:1/a.tar?token={SECRET}"


class NumberModel(MeanModel):
    def training_step(self, batch, batch_idx):
        return self.weight * batch["number"].sum()


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OCLDATA_HIDDEN", "[]")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))


@pytest.mark.parametrize("flags", [[], ["--multirun", "hydra/launcher=submitit_local"]])
@pytest.mark.usefixtures("warm_subprocesses")
def test_run_prints_and_saves_no_credentials(flags, tmp_path, capfd):
    write_shards(shards := tmp_path / "data", [4, 4])
    Path("conf/dataset").mkdir(parents=True)
    with serve(shards) as server:
        private_url = server.url.replace("//", f"//me:{SECRET}@")
        keys = {"val_shards": [f"pipe:TOKEN={SECRET} cat {shards}/shard-000000.tar"], "batch_size": 2, "num_workers": 0}
        OmegaConf.save({"defaults": ["base_webdataset"], **keys}, "conf/dataset/mine.yaml")
        arguments = [
            "--config-dir=conf",
            "+dataset=mine",
            f"model._target_={__name__}.NumberModel",
            "trainer.max_steps=1",
        ]
        arguments += [
            f"dataset.train_shards={private_url}/shard-00000{{0..1}}.tar?token={SECRET}",
            "hydra.sweep.dir=outputs",
        ]
        main([*flags, *arguments])
    assert server.count_downloads() and SECRET not in "".join(capfd.readouterr())
    saved = {path: path.read_bytes() for path in Path("outputs").rglob("*") if path.is_file()}
    assert {"last.ckpt", "config.yaml"} <= {path.name for path in saved}
    assert [path for path, data in saved.items() if SECRET.encode() in data] == []


@pytest.mark.parametrize(
    "override",
    [
        URL,
        f"dataset.batch_size={URL}",
        f"dataset.decode={URL}",
        f"dataset.train_shards=['{URL}'",
        f"dataset.train_shards='{URL}','{URL}'",
        f"dataset.train_shard={URL}",
        f"dataset.0_shards={URL}",
        f"dataset.train_shards='pipe:cat -{SECRET} a.tar',b.tar",
    ],
)
def test_errors_contain_no_credentials(override):
    with pytest.raises(SystemExit) as caught:
        main(["+dataset=dummy", override])
    assert str(caught.value).startswith("error") and SECRET not in str(caught.value)


def test_checkpoint_urls_with_one_file_name_are_each_downloaded(tmp_path, capfd):
    with serve(tmp_path) as server:
        for seed in (1, 2):
            _, weight = train_mean_model(str(seed), f"seed={seed}", "trainer.max_steps=1")
            capfd.readouterr()
            url = f"{server.url.replace('//', f'//me:{SECRET}@')}/{seed}/checkpoints/last.ckpt?token={SECRET}"
            main([*TINY_RUN, "mode=validate", f"load_checkpoint={url}"])
            output = "".join(capfd.readouterr())
            assert f"{weight:.4g}" in output.rpartition("Finished")[2] and SECRET not in output


def test_datamodule_receives_unredacted_locations(monkeypatch):
    monkeypatch.setenv("PASSWORD", SECRET)
    Path("dataset").mkdir()
    locations = {"train_shards": URL.replace(SECRET, "${oc.env:PASSWORD}"), "test_shards": "${.train_shards}"}
    OmegaConf.save({"defaults": ["base_webdataset"], **locations}, "dataset/mine.yaml")
    command = f"pipe:curl -H 'Key: {SECRET}' ~/é{{0..1}}.tar"
    datamodule = load_datamodule("mine", [f'dataset.val_shards=["{command}",b.tar]'], config_dir=".")
    assert datamodule.splits == {"train": URL, "val": [command, "b.tar"], "test": URL}


def test_saved_config_reports_missing_credentials():
    saved = {"_target_": "ocldata.WebdatasetDataModule", "train_shards": "${ocldata.hidden:0,s3://bucket/a.tar}"}
    with pytest.raises(ConfigError, match=r"train_shards: the credentials for s3://bucket/a\.tar were not saved"):
        make_datamodule(OmegaConf.create(saved))


def test_prepare_sends_credentials_as_a_header(tmp_path):
    (tmp_path / "file").write_bytes(b"contents")
    with serve(tmp_path) as server:
        assert download_file(f"{server.url.replace('//', '//me:p%40ss@')}/file", tmp_path).read_bytes() == b"contents"
        assert server.authorization == "Basic bWU6cEBzcw=="
