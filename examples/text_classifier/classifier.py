"""A bag-of-words classifier on padded batches."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional


class TextClassifier(pl.LightningModule):
    def __init__(self, vocabulary_size: int, topics: int, width: int = 32, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.head = nn.Linear(width, topics)
        self.learning_rate = learning_rate

    def forward(self, input_ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        # The pad value 0 is also a token id, so the mask comes from the lengths.
        is_token = torch.arange(input_ids.shape[1], device=input_ids.device) < lengths[:, None]
        embedding_sum = (self.embedding(input_ids) * is_token[..., None]).sum(dim=1)
        return self.head(embedding_sum / lengths[:, None].clamp(min=1))

    def training_step(self, batch: dict) -> torch.Tensor:
        return functional.cross_entropy(self(batch["input_ids"], batch["input_ids_length"]), batch["label"])

    def validation_step(self, batch: dict) -> None:
        predicted = self(batch["input_ids"], batch["input_ids_length"]).argmax(dim=1)
        accuracy = (predicted == batch["label"]).float().mean()
        self.log("val/accuracy", accuracy, batch_size=batch["batch_size"], sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)
