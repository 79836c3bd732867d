"""The examples on tables, run with their documented commands."""

import re
from pathlib import Path

import pytest
import torch

from ocldata.train import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_example(name, *overrides):
        monkeypatch.syspath_prepend(ROOT / "examples" / name)
        main(
            [f"--config-dir={ROOT}/examples/{name}/conf", f"+experiment={name}", "trainer.accelerator=cpu", *overrides]
        )
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, intra-op threads make these small steps ten times slower.
    yield run_example
    torch.set_num_threads(threads)


def parse_accuracy(output):
    return float(output.rpartition("val/accuracy")[2].split()[0])


def parse_privacy_report(output):
    match = re.search(r"epsilon = (\S+) at delta = 1e-05, after (\d+) steps at a sample rate of (\S+)", output)
    return tuple(map(float, match.groups()))


def test_the_text_classifier_learns(run_example):
    assert parse_accuracy(run_example("text_classifier", "trainer.max_epochs=2")) > 0.8


def test_private_training_learns_and_accounts_across_a_resume(run_example):
    accountant = pytest.importorskip("opacus.accountants").RDPAccountant()
    run_example("private_training", "trainer.max_steps=40", "hydra.run.dir=first")
    output = run_example("private_training", "trainer.max_steps=100", "load_checkpoint=first")
    for _ in range(100):
        accountant.step(noise_multiplier=1.1, sample_rate=128 / 8192)
    assert parse_privacy_report(output) == pytest.approx((accountant.get_epsilon(1e-5), 100, 128 / 8192), abs=1e-3)
    assert parse_accuracy(output) > 0.85


def test_private_training_takes_a_step_of_secret_noise_on_an_empty_draw(run_example, monkeypatch):
    optimizer = pytest.importorskip("opacus.optimizers").DPOptimizer
    add_noise, steps = optimizer.add_noise, []

    def record_noise(self):
        add_noise(self)
        steps.append((len(self.params[0].grad_sample), self.params[0].grad.clone()))

    monkeypatch.setattr(optimizer, "add_noise", record_noise)
    for _ in range(2):
        overrides = "dataset.batch_size=1", "dataset.train_files.row_count=20", "dataset.seed=0", "trainer.max_epochs=1"
        assert parse_privacy_report(run_example("private_training", *overrides))[1:] == (20, 0.05)
    noises = [gradient for size, gradient in steps if size == 0]
    assert len(steps) == 40 and len(noises) >= 4
    assert torch.stack(noises).std() == pytest.approx(1.1, rel=0.15)
    assert not torch.equal(noises[0], noises[len(noises) // 2])


def test_private_training_needs_poisson_sampling(run_example):
    pytest.importorskip("opacus")
    with pytest.raises(SystemExit, match="sampling=poisson"):
        run_example("private_training", "dataset.sampling=shuffle")
