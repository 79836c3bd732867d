"""A PyTorch loop without Lightning's Trainer, which stops in mid-epoch and resumes.

python examples/plain_loop.py                                # random images
python examples/plain_loop.py clevr dataset.batch_size=64    # any dataset config, with overrides
"""

import sys
from collections.abc import Sequence

import torch
from torch import nn

import ocldata


def main(name: str = "dummy", overrides: Sequence[str] = ()) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def train_step(batch: dict) -> float:
        loss = nn.functional.mse_loss(model(batch["image"]), batch["image"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    datamodule = ocldata.load_datamodule(name, overrides)
    loader = datamodule.train_dataloader(device=device)
    print(f"{len(loader)} batches in an epoch; the first has a loss of {train_step(next(iter(loader))):.4f}")
    loader_state = loader.state_dict()  # A small dict of plain values: save it beside the weights.
    datamodule.close()

    datamodule = ocldata.load_datamodule(name, overrides)
    loader = datamodule.train_dataloader(device=device)
    loader.load_state_dict(loader_state)
    for epoch in range(3):  # The first iterator finishes the interrupted epoch; each later one is the next epoch.
        losses = [train_step(batch) for batch in loader]
        print(f"epoch {epoch}: {len(losses)} batches, mean loss {sum(losses) / max(len(losses), 1):.4f}")
    datamodule.close()


if __name__ == "__main__":
    main(*sys.argv[1:2], overrides=sys.argv[2:])
