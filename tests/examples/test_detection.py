import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples/detection/train_detector.py"


def test_the_loss_falls(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--steps=8", "--size=48"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 8 and losses[-1] < 0.8 * losses[0]
