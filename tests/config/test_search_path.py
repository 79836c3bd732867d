"""Finding and reading config files, also from a user's Hydra app."""

import sys

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

from ocldata import config, load_datamodule
from ocldata.config.search_path import SHIPPED_CONFIG_DIRECTORY
from ocldata.errors import ConfigError
from tests.support.configs import FLIP, load_first_batch, write_yaml
from tests.support.tars import write_shards


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [dummy, _self_]\nbatch_sise: 8", "dataset/mine.*'batch_size'"),
        ("defaults: [dumy, _self_]", "'dummy'"),
        ("defaults: [base_dummy, _self_]", "dataset.data_shapes needs a value"),
        ("_target_: ocldata.DummyDataModule\nbatch_sise: 8", "'batch_size'"),
        ("_target_: ocldata.WebdatasetDataModule\nbatch_size: many", "dataset.batch_size.*an integer"),
        ("batch_size: 8", "no _target_"),
        (f"defaults: [dummy, _self_]\ntrain_transforms: {{010: {{_target_: {FLIP}}}}}", "as 8.*quotes"),
        ("a: 1\n\tb: 2", "mine.yaml, line 2"),
        ("a: 1\na: 2", "mine.yaml, line 2.*duplicate"),
        ("- a", "mine.yaml must hold keys"),
        ("", "'mine' is empty"),
        ("train_shards: data", r"defaults: \[base_webdataset"),
        ("defaults: [_self_, base_dummy]\nbatch_size: 3", "put _self_ after base_dummy"),
        ("defaults: [base_webdataset, _self_, {override /preprocessing@_here_: square}]", "Could not override"),
    ],
)
def test_invalid_config_file_is_refused(tmp_path, text, message):
    write_yaml(tmp_path, "dataset/mine", text)
    with pytest.raises(ConfigError, match=message):
        load_datamodule("mine", config_dir=tmp_path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_config_file_encodings_and_line_endings(tmp_path, encoding, newline):
    shards = write_shards(tmp_path / "données [1]", [4])
    text = (
        f"# @package _global_\ndataset:\n  _target_: ocldata.WebdatasetDataModule\n  val_shards: {shards}\n  cache: off"
    )
    write_yaml(tmp_path, "dataset/mine", "").write_text(text, encoding=encoding, newline=newline)
    if encoding == "utf-16":
        with pytest.raises(ConfigError, match=r"mine\.yaml is not UTF-8"):
            load_datamodule("mine", config_dir=tmp_path)
    else:
        datamodule = load_datamodule("mine", ["dataset.num_workers=0"], config_dir=tmp_path)
        assert load_first_batch(datamodule, "val")["number"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("start", ["# Café\n\n", "---\n"])
def test_the_package_line_need_not_be_first(tmp_path, start):
    write_yaml(tmp_path, "experiment/mine", start + "# @package _global_\ndataset: {batch_size: 3}")
    assert load_first_batch(load_datamodule("dummy", ["+experiment=mine"], config_dir=tmp_path))["batch_size"] == 3


def test_user_configs_take_precedence_except_for_the_root_config(tmp_path):
    write_yaml(tmp_path, "dataset/clevr", "defaults: [dummy, _self_]\nbatch_size: ${size}")
    write_yaml(tmp_path, "config", "anything: 1")
    assert load_first_batch(load_datamodule("clevr", ["+size=3"], config_dir=tmp_path))["batch_size"] == 3


def test_inside_a_running_hydra_app(tmp_path, monkeypatch):
    write_yaml(tmp_path / "conf", "app", "defaults: [{dataset: dummy}, _self_]\nrate: 2")
    write_yaml(tmp_path / "more", "dataset/dummy", "_target_: builtins.dict\nmine: true")
    monkeypatch.chdir(tmp_path)
    seen = []

    @hydra.main(config_path=str(tmp_path / "conf"), config_name="app", version_base="1.3")
    def app(cfg):
        running = GlobalHydra.instance().hydra
        assert load_first_batch(load_datamodule("dummy", ["dataset.batch_size=2"]))["batch_size"] == 2
        assert GlobalHydra.instance().hydra is running and hydra.compose("app").rate == 2
        seen.extend([config.make_datamodule(cfg.dataset), hydra.utils.instantiate(cfg.dataset)])

    quiet = ["app.py", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    for arguments in ([], ["--config-dir", "more"]):
        monkeypatch.setattr(sys, "argv", quiet + arguments)
        app()
    assert torch.equal(load_first_batch(seen[0])["image"], load_first_batch(seen[1])["image"])
    assert seen[2:] == [{"mine": True}] * 2


@pytest.mark.parametrize("choice", ["dataset=dummy", "+dataset=dummy"])
def test_plain_hydra_takes_the_dataset_with_and_without_a_plus(choice):
    with hydra.initialize_config_dir(str(SHIPPED_CONFIG_DIRECTORY), version_base="1.3"):
        assert hydra.compose("config", [choice]).dataset.batch_size == 4


def test_yml_file_takes_precedence_over_a_shipped_config(tmp_path):
    path = write_yaml(tmp_path, "dataset/clevr", "defaults: [dummy, _self_]\nbatch_size: 3")
    path.rename(path.with_suffix(".yml"))
    assert load_datamodule("clevr", config_dir=tmp_path).batch_size == 3
