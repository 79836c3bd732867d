"""Fine-tune a pretrained timm model on a directory of classes, with DeiT's augmentations. Needs `pip install timm`.

python examples/fine_tuning/fine_tune.py ~/photos
python examples/fine_tuning/fine_tune.py ~/photos --model convnext_tiny.fb_in1k --epochs 20 dataset.batch_size=64

The model must take images of 224 x 224 with ImageNet's mean and standard deviation, as `preprocessing=deit` gives them.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import timm
import torch
from torch import nn

import ocldata


class Classifier(L.LightningModule):
    """Checkpoints keep the arguments, so `Classifier.load_from_checkpoint(path)` knows the class names."""

    def __init__(self, model_name: str, class_names: list[str], learning_rate: float, pretrained: bool = True) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = timm.create_model(model_name, pretrained=pretrained, num_classes=len(class_names))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images)

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        # After MixUp or CutMix, each label is a distribution over the classes.
        loss = nn.functional.cross_entropy(self(batch["image"]), batch["label"], label_smoothing=0.1)
        self.log("train/loss", loss, batch_size=batch["batch_size"], prog_bar=True)
        return loss

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        accuracy = (self(batch["image"]).argmax(dim=1) == batch["label"]).float().mean()
        self.log("val/accuracy", accuracy, batch_size=batch["batch_size"], prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["learning_rate"], weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main(argv: Sequence[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="CLASS/*.jpg, or train/CLASS/*.jpg and val/CLASS/*.jpg")
    parser.add_argument("overrides", nargs="*", help="such as dataset.batch_size=64")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--output-directory", type=Path, default="outputs/fine_tuning")
    arguments = parser.parse_intermixed_args(argv)

    L.seed_everything(0)
    root = arguments.root.replace("'", r"\'")
    overrides = [f"dataset.root='{root}'", "preprocessing=deit", *arguments.overrides]
    datamodule = ocldata.load_datamodule("directory", overrides)
    model = Classifier(arguments.model, datamodule.class_names, arguments.learning_rate, arguments.pretrained)
    trainer = L.Trainer(max_epochs=arguments.epochs, default_root_dir=arguments.output_directory)
    trainer.fit(model, datamodule=datamodule)
    return trainer


if __name__ == "__main__":
    main()
