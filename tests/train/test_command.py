"""`python -m ocldata.train`, and the examples."""

import csv
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from hydra.types import RunMode

from ocldata.config.composer import Composer
from ocldata.models import SlotAttentionAutoencoder, SlotMixture
from ocldata.train import demo, main
from tests.support.training import REPOSITORY_ROOT, TINY_RUN, MeanModel, read_last_checkpoint, train_mean_model


def test_demo_is_labelled_and_writes_its_outputs(monkeypatch, capsys, cache_dir):
    monkeypatch.setattr(demo, "_SAMPLE_COUNTS", {"train": 8, "val": 2, "test": 2})
    arguments = ["+dataset=clevr", "dataset.batch_size=4", "dataset.num_workers=0", "trainer.max_steps=3"]
    main(arguments)
    output = capsys.readouterr().out
    (run_directory,) = Path("outputs").iterdir()
    summary = output[output.index("Finished") :]
    for text in (output.splitlines()[0], summary):
        assert "demo" in text and "ocldata prepare clevr" in text
    assert "demo" in run_directory.name and "waiting for data" in summary and "val/ari" in summary
    assert (run_directory / "slots-val.png").exists()
    with (run_directory / "logs/version_0/metrics.csv").open() as file:
        assert sum(bool(row["train/loss"]) for row in csv.DictReader(file)) == 3

    shard = next(cache_dir.glob("demo/*/test/*.tar"))
    modified_time = shard.stat().st_mtime_ns
    main([*arguments, "mode=test", f"load_checkpoint={run_directory}"])
    assert "test/ari" in capsys.readouterr().out and shard.stat().st_mtime_ns == modified_time
    assert "SlotMixture" in (run_directory / ".hydra/config.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model.num_slots=5", "load_checkpoint=mixture/checkpoints/last.ckpt"], "SlotMixture"),
        (["load_checkpoint=missing.ckpt"], "SlotMixture"),
        (["model=slot_attention"], "SlotAttentionAutoencoder"),
        (["model.learned_slots=true"], "SlotAttentionAutoencoder"),
        (["load_checkpoint=attention/checkpoints/last.ckpt"], "SlotAttentionAutoencoder"),
        (["load_weights=attention"], "SlotAttentionAutoencoder"),
        (["hydra.run.dir=attention"], "SlotAttentionAutoencoder"),
        (["--config-dir=conf"], "UserModel"),
        (["--config-dir=other", "+setup=mine"], "UserModel"),
    ],
)
def test_demo_model_matches_the_overrides_and_the_checkpoint(capsys, arguments, expected):
    for name, model in (("mixture", SlotMixture()), ("attention", SlotAttentionAutoencoder())):
        Path(name, "checkpoints").mkdir(parents=True)
        torch.save({"state_dict": model.state_dict()}, f"{name}/checkpoints/last.ckpt")
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/slot_attention.yaml").write_text("_target_: models.UserModel")
    files = {"setup": "# @package _global_\ndefaults: [override /model: mine]", "model": "_target_: models.UserModel"}
    for group, text in files.items():
        Path("other", group).mkdir(parents=True)
        Path("other", group, "mine.yaml").write_text(text)
    main(["+dataset=clevr6", *arguments, "--cfg=job", "--package=model"])
    assert f"models.{expected}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "one of: .*clevr6, "),
        (["+dataset=coco"], "ocldata prepare coco"),
        (["+experiment=slot_attention/clevr6"], "ocldata prepare clevr"),
        (["+experiment=slot_attention/clevr10"], "ocldata prepare clevr"),
        (["+experiment=slot_attention/scenes"], "ocldata prepare scenes --output data/scenes"),
        (["+dataset=coco", "+prepare_name=scenes"], "ocldata prepare coco"),
        (["+dataset=clevr", "dataset.train_shards=mine"], "DATASET_PREFIX is not set"),
        (["--config-dir", "nowhere", "+dataset=clevr"], "nowhere does not exist"),
        (["+dataset=dummy", "+dataset.batch_sise=8"], "'batch_size'"),
        (["+dataset=dummy", "model.num_slot=3"], "'num_slots'"),
        (["+dataset=dummy", "model._target_=torch.nn.ReLU"], "LightningModule, not ReLU"),
        ([*TINY_RUN, "dataset._target_=torch.nn.ReLU"], "dataset._target_ must build a datamodule.* not ReLU"),
        ([*TINY_RUN, "model.rate=fast"], "model.rate: expected a number"),
        ([*TINY_RUN, "trainer.max_step=3"], "'max_steps'"),
        ([*TINY_RUN, "trainer.max_steps=many"], "trainer.max_steps: expected an integer"),
        ([*TINY_RUN, "trainer.precision=bf16-mix"], "'bf16-mixed'"),
        ([*TINY_RUN, "trainer.val_check_interval=99"], "val_check_interval"),
        ([*TINY_RUN, "trainer.min_epochs=12"], "min_epochs also needs"),
        ([*TINY_RUN, "trainer.logger=wandb"], "trainer.logger: expected a _target_"),
        ([*TINY_RUN, "trainer.callbacks=[early_stopping]"], "trainer.callbacks: expected a _target_"),
        ([*TINY_RUN, "load_checkpoint="], "load_checkpoint is empty"),
        (["dataset=null"], "No dataset was given"),
        ([*TINY_RUN, "trainer=dpp"], "'ddp'"),
        ([*TINY_RUN, "mode=validation"], "'validate'"),
        ([*TINY_RUN, "load_checkpoint=epoch=1.ckpt"], "epoch=1.ckpt does not exist"),
        ([*TINY_RUN, f"load_checkpoint={__file__}"], "Cannot load the checkpoint"),
    ],
)
def test_user_error_exits_with_a_short_message(arguments, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}") as caught:
        main(arguments)
    assert len(str(caught.value).splitlines()) <= 4


def test_demo_sets_no_batch_size_beside_a_global_batch_size(capsys):
    for arguments, expected in (([], True), (["dataset.global_batch_size=4"], False)):
        main(["+dataset=clevr", *arguments, "--cfg=hydra", "--package=hydra.overrides.task"])
        assert ("dataset.batch_size" in capsys.readouterr().out) == expected


def test_dataset_prefix_disables_the_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    with pytest.raises(SystemExit, match="ocldata prepare clevr"):
        main(["+dataset=clevr"])


def test_seed_determines_the_result_and_default_limits_apply():
    assert train_mean_model("a", "seed=0") == train_mean_model("b", "seed=0") != train_mean_model("c", "seed=1")
    assert read_last_checkpoint("a")[0] == 10 * 4
    assert train_mean_model("d", "trainer.max_epochs=11")[0] == 11 * 4


def test_checkpoint_resumes_and_evaluates(capsys):
    expected = train_mean_model("expected", "trainer.max_steps=11")
    for limit in ("trainer.max_steps=6", "trainer.max_epochs=1"):
        train_mean_model("first", limit)
        assert (
            train_mean_model("second", "trainer.max_steps=11", "load_checkpoint=first/checkpoints/last.ckpt")
            == expected
        )
        shutil.rmtree("first"), shutil.rmtree("second")
    main([*TINY_RUN, "mode=validate", "load_checkpoint=expected"])
    assert f"{expected[1]:.4g}" in capsys.readouterr().out.rpartition("Finished")[2]
    main([*TINY_RUN, "trainer.max_steps=11", "load_checkpoint=expected"])
    assert "the checkpoint is at the limit" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"(?s)Cannot load the checkpoint.*Missing key"):
        main(["+dataset=dummy", "mode=validate", "load_checkpoint=expected"])


def test_a_requeued_job_continues_from_its_own_checkpoint(monkeypatch, capsys):
    expected = train_mean_model("expected", "trainer.max_steps=15")
    train_mean_model("start", "trainer.max_steps=2")
    job = ["job", "trainer.max_steps=15", "load_checkpoint=start"]
    monkeypatch.setenv("FAIL_AT_STEP", "13")
    with pytest.raises(RuntimeError, match="node failure"):
        train_mean_model(*job)
    assert read_last_checkpoint("job")[0] == 10
    monkeypatch.setenv("FAIL_AT_STEP", "5")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train_mean_model(*job) == expected


def test_trainer_arguments_need_no_plus():
    best = "trainer.callbacks.best={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:weight,dirpath:best}"
    quiet = ["trainer.logger=false", "trainer.enable_progress_bar=false", "+trainer.max_epochs=1"]
    assert train_mean_model("a", "trainer.accumulate_grad_batches=2", best, *quiet)[0] == 2
    assert list(Path("best").glob("*.ckpt")) and not Path("a/logs").exists()
    main([*TINY_RUN, "trainer.fast_dev_run=true", "hydra.run.dir=b"])
    assert not Path("b/checkpoints").exists()


def test_slurm_config_requests_one_task_per_gpu():
    overrides = ["+dataset=dummy", "trainer=slurm", "trainer.devices=8"]
    launcher = Composer().load_configuration("config", overrides, RunMode.RUN).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher") and launcher.tasks_per_node == launcher.gpus_per_node == 8


@pytest.mark.usefixtures("warm_subprocesses")
def test_a_sweep_runs_through_submitit():
    main(["--multirun", *TINY_RUN, "trainer.max_steps=2", "seed=1", "hydra/launcher=submitit_local"])
    (run_directory,) = Path("multirun").glob("*/0_dummy")
    assert read_last_checkpoint(run_directory) == train_mean_model("here", "trainer.max_steps=2", "seed=1")


def test_the_own_project_example_learns(monkeypatch, capsys):
    project = REPOSITORY_ROOT / "examples/own_project"
    monkeypatch.syspath_prepend(project)
    runpy.run_path(str(project / "stripes.py"))["write_data"](Path("data"))
    main(["--config-dir", str(project / "conf"), "+dataset=stripes"])
    assert float(capsys.readouterr().out.rpartition("val/accuracy")[2].split()[0]) > 0.9


def test_the_plain_loop_example_resumes(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "examples/plain_loop.py"))["main"]()
    output = capsys.readouterr().out
    assert "epoch 0: 3 batches" in output and "epoch 1: 4 batches" in output


class NoLoss(MeanModel):
    def training_step(self, batch, batch_idx):
        return None


def test_steps_without_a_loss_are_counted(capsys):
    main(["+dataset=dummy", f"model._target_={__name__}.NoLoss", "trainer.max_steps=3"])
    assert ["steps", "3"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_ineffective_batch_size_logs_a_warning(capsys):
    train_mean_model("a", "dataset.batch_size=2", "dataset.global_batch_size=4", "trainer.max_steps=1")
    assert capsys.readouterr().err.startswith("dataset.batch_size has no effect")


def test_monitor_receives_the_metric_of_a_run_that_stops_mid_epoch():
    best = "trainer.callbacks.best={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:weight,dirpath:best}"
    _, weight = train_mean_model("a", "trainer.max_steps=2", best)
    (path,) = Path("best").iterdir()
    (state,) = torch.load(path)["callbacks"].values()
    assert state["best_model_score"] == pytest.approx(weight)
    assert train_mean_model("b", "trainer.max_steps=6", f"load_checkpoint={path}") == train_mean_model(
        "c", "trainer.max_steps=6"
    )
