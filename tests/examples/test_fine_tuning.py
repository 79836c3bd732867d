import runpy
from pathlib import Path

import torch

from tests.support.prepared import encode_image, generate_noise, write_files


def test_the_example_trains_and_saves_the_class_names(tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the example sets is undone.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tuning/fine_tune.py"))
    images = {f"{('cat', 'dog')[seed % 2]}/{seed}.png": encode_image(generate_noise(seed)) for seed in range(5)}
    root = write_files(tmp_path / "Ann's photos, 2024", images)
    options = ["--model=test_resnet", "--no-pretrained", "--epochs=1", f"--output-directory={tmp_path}"]
    trainer = example["main"]([str(root), *options, "dataset.batch_size=2", "dataset.num_workers=0"])
    assert trainer.global_step == 2
    assert torch.isfinite(trainer.callback_metrics["val/accuracy"])
    model = example["Classifier"].load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert (model.hparams["class_names"], model.model.num_classes) == (["cat", "dog"], 2)
