"""A run directory belongs to one config."""

import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from ocldata.train import main
from ocldata.train.run_directory import compute_config_digests
from tests.support.training import TINY_RUN, read_last_checkpoint, train_mean_model


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_changed_config_is_refused_before_anything_is_overwritten(monkeypatch):
    monkeypatch.setenv("RATE", "0.1")
    overrides = ["model.rate=${oc.decode:${oc.env:RATE}}", "trainer.max_steps=2"]
    train_mean_model("run", *overrides)
    files = read_files("run")
    changes = {
        "model.rate, seed": ["model.rate=0.2", "seed=1"],
        "dataset.train_transforms.t90_normalize.std": ["dataset.train_transforms.t90_normalize.std=1"],
        "trainer.gradient_clip_val": ["trainer.gradient_clip_val=1", "load_checkpoint=run"],
        "dataset.batch_size": ["dataset.batch_size=2", "mode=test"],
    }
    for keys, changed_overrides in changes.items():
        with pytest.raises(SystemExit, match=rf"Changed: {keys}\.\n"):
            train_mean_model("run", *overrides, *changed_overrides)
    train_mean_model("run", *overrides, "mode=test", "trainer.logger=false")
    monkeypatch.setenv("RATE", "0.2")
    with pytest.raises(SystemExit, match=r"Changed: model\.rate\.\n"):
        train_mean_model("run", *overrides)
    assert read_files("run") == files


def test_limits_and_workers_may_change_and_so_may_a_run_without_a_checkpoint():
    with pytest.raises(SystemExit, match="expected a number"):
        train_mean_model("run", "model.rate=fast")
    train_mean_model("run", "trainer.max_epochs=1")
    resumed = train_mean_model("run", "trainer.max_steps=6", "dataset.num_workers=1", "trainer.devices=auto", "seed=0")
    assert resumed == train_mean_model("uninterrupted", "trainer.max_steps=6")
    assert OmegaConf.load("run/.hydra/config.yaml").trainer.max_steps == 6


@pytest.mark.parametrize(("key", "may_move"), [("root", True), ("val_directory", True), ("sampling_field", False)])
def test_data_may_move_with_an_environment_variable(monkeypatch, key, may_move):
    digests = []
    for location in ("/old", "/new"):
        monkeypatch.setenv("DATA", location)
        dataset = {key: "${oc.env:DATA}/images", "joins": [{"path": "${oc.env:DATA}/labels.csv"}]}
        digests.append(compute_config_digests(OmegaConf.create({"dataset": dataset | {"datasets": {"a": dataset}}})))
    assert (digests[0] == digests[1]) == may_move


def test_directory_of_an_earlier_version_is_compared_by_its_saved_config():
    train_mean_model("run", "trainer.max_steps=1")
    Path("run/.hydra/digests.json").unlink()
    saved = OmegaConf.load("run/.hydra/config.yaml")
    del saved.dataset["sampling"]  # A key that the earlier version lacked.
    OmegaConf.save(saved, "run/.hydra/config.yaml")
    with pytest.raises(SystemExit, match=r"Changed: model\.rate\.\n"):
        train_mean_model("run", "model.rate=0.2")
    assert train_mean_model("run", "trainer.max_steps=2")[0] == 2


@pytest.mark.parametrize("directory", ["root", "memory://run-directory-test"])
def test_default_root_dir_belongs_to_one_config(directory):
    arguments = [*TINY_RUN, f"trainer.default_root_dir={directory}", "trainer.max_steps=1", "trainer.logger=false"]
    main(arguments)
    with pytest.raises(SystemExit, match=r"Changed: model\.rate"):
        main([*arguments, "model.rate=0.2"])


def test_sweep_jobs_have_separate_directories_under_default_root_dir():
    arguments = ["--multirun", *TINY_RUN, "trainer.max_steps=2", "trainer.default_root_dir=root"]
    main([*arguments, "seed=1,2"])
    assert read_last_checkpoint("root/1_dummy") == train_mean_model("single", "trainer.max_steps=2", "seed=2")
    assert read_last_checkpoint("root/0_dummy") != read_last_checkpoint("root/1_dummy")
    shutil.rmtree("multirun")
    with pytest.raises(SystemExit, match="Changed: seed"):
        main([*arguments, "seed=3"])


@pytest.mark.parametrize("name", ["${x}", "a${b \\${c} 'd' \"e\""])
def test_working_directory_is_not_interpolated(name, tmp_path, monkeypatch):
    (tmp_path / name / "conf").mkdir(parents=True)
    monkeypatch.chdir(name)
    arguments = ["--config-dir=conf", *TINY_RUN, "trainer.max_steps=1", "model.label=${hydra:runtime.cwd}"]
    main(arguments)
    main(["--multirun", *arguments])
    assert len(list(Path().rglob("last.ckpt"))) == 2 and [path.name for path in tmp_path.iterdir()] == [name]


def test_directory_that_fsspec_would_truncate_is_refused():
    Path("a").mkdir()
    with pytest.raises(SystemExit, match="contains '::'"):
        train_mean_model("a::b", "trainer.max_steps=1")
    assert list(Path("a").iterdir()) == []
