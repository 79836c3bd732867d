"""DINOSAUR, its encoders and its experiments."""

import csv
import json

import numpy as np
import pytest
import torch
from hydra.types import RunMode
from PIL import Image
from pycocotools.coco import COCO
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision
lazy import timm
lazy import transformers

from ocldata.cli import main as run_cli
from ocldata.config.composer import Composer
from ocldata.config.datamodules import compose_datamodule
from ocldata.config.objects import build_node
from ocldata.errors import ConfigError
from ocldata.models import Dinosaur, PatchEncoder, get_feature_shape
from ocldata.train import main as train
from tests.support.configs import load_first_batch
from tests.support.tars import write_shards

SMALL = ["model.slot_size=8", "model.decoder_width=8", "dataset.num_workers=0", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    """A tiny random ViT that is saved without a pooler, as DINO's are."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = transformers.ViTModel(transformers.ViTConfig(patch_size=32, **sizes), add_pooling_layer=False)
    model.save_pretrained(directory := str(tmp_path_factory.mktemp("encoder")))
    return directory


def test_transformers_encoder_gives_the_last_blocks_patch_tokens(encoder_directory):
    images, encoder = torch.randn(2, 3, 64, 96), PatchEncoder(encoder_directory)
    reference = transformers.ViTModel.from_pretrained(encoder_directory)
    tokens = reference(images, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states[-1]
    torch.testing.assert_close(encoder(images), tokens[:, 1:].view(2, 2, 3, 8))
    torch.testing.assert_close(encoder.state_dict(), PatchEncoder(encoder_directory).state_dict())
    assert get_feature_shape(encoder_directory) == [7, 7, 8]


def test_timm_encoder_gives_the_last_blocks_patch_tokens(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *args, **kwargs: None)
    encoder, outputs = PatchEncoder("timm/test_vit"), []
    encoder.network.blocks[-1].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    features = encoder(torch.randn(1, 3, 32, 32))
    assert list(features.shape[1:]) == get_feature_shape("timm/test_vit", 32)
    assert torch.equal(features.flatten(1, 2), outputs[0].view(1, 5, -1)[:, 1:])


def test_convolutional_encoders_raise_config_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet"}))
    for name in ("timm/resnet18", str(tmp_path)):
        with pytest.raises(ConfigError, match="not a vision transformer"):
            get_feature_shape(name)


def test_reconstruction_is_the_masked_sum_of_the_slots_features():
    model = Dinosaur([2, 3, 5], num_slots=4, slot_size=8, decoder_width=6)
    torch.nn.init.normal_(model.to_features[0].bias)
    reconstruction, masks, slots = model(torch.randn(2, 2, 3, 5))
    slot_features = model.to_features(model.decoder(slots[:, :, None, None] + model.positions))
    torch.testing.assert_close(reconstruction, (slot_features * masks[..., None]).sum(dim=1))


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize("mask_source", ["decoder", "attention"])
@pytest.mark.parametrize("size", [0, 2])
def test_every_parameter_gets_a_gradient_for_ddp(size, mask_source):
    model = Dinosaur([2, 2, 5], slot_size=8, decoder_width=6, mask_source=mask_source)
    batch = {"image": torch.zeros(size, 3, 8, 8), "features": torch.randn(size, 4, 5).half()}
    with torch.autocast("cpu", torch.bfloat16):
        model.training_step(batch, 0).backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert gradients.isfinite().all() and gradients.any() == (size > 0)


def test_invalid_features_raise_config_error():
    model, images = Dinosaur([2, 2, 5], slot_size=8, decoder_width=6), torch.zeros(1, 3, 8, 8)
    with pytest.raises(ConfigError, match="ModelFeatures adds 'features'"):
        model.validation_step({"image": images}, 0)
    with pytest.raises(ConfigError, match=r"as \[1, 2, 2, 5\], not torch.float32 \[1, 5, 2, 2\]"):
        model.validation_step({"image": images, "features": torch.zeros(1, 5, 2, 2)}, 0)
    with pytest.raises(ConfigError, match=r"model\.feature_shape"):
        Dinosaur(768)


@pytest.mark.parametrize(
    ("name", "side", "feature_size", "num_slots", "slot_size", "width", "steps"),
    [
        ("coco", 14, 768, 7, 256, 2048, 500_000),
        ("voc", 14, 768, 6, 256, 2048, 300_000),
        ("movi_c", 28, 384, 11, 128, 1024, 500_000),
        ("movi_e", 28, 384, 24, 128, 1024, 500_000),
    ],
)
def test_experiments_have_the_papers_settings(name, side, feature_size, num_slots, slot_size, width, steps):
    config = Composer().load_configuration("config", [f"+experiment=dinosaur/{name}"], RunMode.RUN)
    trainer = config.trainer
    assert (config.dataset.global_batch_size, trainer.max_steps, trainer.gradient_clip_val) == (64, steps, 1)
    with torch.device("meta"):
        model = build_node(config.model, "model")
    assert (model.hparams.feature_shape, model.hparams.num_slots) == ([side, side, feature_size], num_slots)

    # Counted from the layers of the authors' configs.
    projection = 2 * feature_size + (feature_size + 1) * (feature_size + slot_size)
    attention = (2 + 3 * 2 + 3 * slot_size + 6 * (slot_size + 1) + 8 * slot_size + 5) * slot_size
    decoder = side**2 * slot_size + (slot_size + 1) * width + (width + 1) * (2 * width + feature_size + 1)
    assert sum(parameter.numel() for parameter in model.parameters()) == projection + attention + decoder
    scheduler = model.configure_optimizers()["lr_scheduler"]["scheduler"]
    rates = [scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step) for step in (5_000, 10_000, 110_000)]
    assert rates == pytest.approx([2e-4, 4e-4, 2e-4])


def test_movi_frames_are_enlarged_and_their_masks_are_not(encoder_directory, tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(24, size=(24, 8, 8, 1), dtype=np.uint8)
    for split in ("train", "val"):
        write_shards(
            tmp_path / "movi_e" / split, [1], lambda _: {"video.npy": ids.repeat(3, 3), "segmentations.npy": ids}
        )
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    datamodule = compose_datamodule(["+experiment=dinosaur/movi_e", f"encoder={encoder_directory}", *SMALL])
    batch = load_first_batch(datamodule, "val")
    shapes = [batch[field].shape[1:] for field in ("image", "features", "mask")]
    assert shapes == [(3, 224, 224), (7, 7, 8), (24, 8, 8)]


def test_coco_shards_without_crowd_flags_are_refused_before_training(encoder_directory, tmp_path, monkeypatch):
    sample = {"image.npy": np.zeros((8, 8, 3), np.uint8), "instance_mask.npy": np.ones((1, 8, 8, 1), np.uint8)}
    for first, split in enumerate(("train", "val")):
        write_shards(
            tmp_path / "coco2017" / split, [1], lambda _: sample | {"instance_category.npy": np.uint8([1])}, first=first
        )
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    monkeypatch.setattr(Dinosaur, "training_step", lambda *_: pytest.fail("Training started."))
    overrides = ["+experiment=dinosaur/coco", f"encoder={encoder_directory}", f"hydra.run.dir={tmp_path}/run", *SMALL]
    with pytest.raises(SystemExit, match="no field 'instance_is_crowd'"):
        train([*overrides, "dataset.global_batch_size=1", "dataset.test_shards=null"])


def resize_and_crop(masks):
    masks = vision.resize(torch.as_tensor(np.array(masks)), [320], InterpolationMode.NEAREST_EXACT)
    return vision.center_crop(masks, [320]).numpy()


def read_coco_labels(root, key):
    """Instance ids, class ids, and the valid pixels of each."""
    coco = COCO(root / "coco/annotations/instances_val2017.json")
    annotations = coco.loadAnns(coco.getAnnIds(int(key), iscrowd=False))
    masks = resize_and_crop([coco.annToMask(one) for one in annotations]) if annotations else np.zeros((0, 320, 320))
    instances = (masks * np.arange(1, len(masks) + 1)[:, None, None]).max(0, initial=0)
    classes = (masks * np.array([one["category_id"] for one in annotations])[:, None, None]).max(0, initial=0)
    return instances, classes, masks.sum(0) <= 1, np.ones((320, 320), bool)


def read_voc_labels(root, key):
    paths = (root / f"voc/VOCdevkit/VOC2012/Segmentation{kind}/{key}.png" for kind in ("Object", "Class"))
    instances, classes = resize_and_crop([np.array(Image.open(path)) for path in paths])
    return instances, classes, classes != 255, classes != 255


def compute_mbo(labels, segments):
    objects, predicted = ([ids == one for one in np.unique(ids)] for ids in (labels, segments))
    best_ious = [max((mask & other).sum() / (mask | other).sum() for other in predicted) for mask in objects]
    return np.mean(best_ious[1:] if 0 in labels else best_ious) if labels.any() else np.nan


@pytest.mark.parametrize(
    ("name", "recipe", "read_labels"), [("coco", "coco", read_coco_labels), ("voc", "voc2012", read_voc_labels)]
)
def test_real_samples_are_scored_by_the_papers_rules(
    name, recipe, read_labels, shared_data, encoder_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    run_cli(["prepare", recipe, "--source", str(shared_data / name), "--limit", "8", "--workers", "0"])
    overrides = [f"+experiment=dinosaur/{name}", f"encoder={encoder_directory}", "dataset.global_batch_size=1", *SMALL]
    run_cli(["preview", *overrides, "--split", "val", "--output", str(tmp_path / "preview.png")])
    train([*overrides, "trainer.max_steps=2", f"hydra.run.dir={tmp_path}/run"])
    assert {"preview.png", "slots-train.png", "slots-val.png"} <= {path.name for path in tmp_path.rglob("*.png")}

    model = Dinosaur.load_from_checkpoint(next(tmp_path.rglob("last.ckpt")), "cpu", weights_only=True).eval()
    batch, expected = load_first_batch(compose_datamodule(overrides), "val"), []
    predictions = functional.interpolate(model(batch["features"].cpu()).masks, 320, mode="bilinear").argmax(dim=1)
    for key, segments in zip(batch["__key__"], predictions.numpy(), strict=True):
        instances, classes, is_valid, is_class_valid = read_labels(shared_data, key)
        is_foreground = is_valid & (instances > 0)
        ari = adjusted_rand_score(instances[is_foreground], segments[is_foreground])
        mbo = compute_mbo(instances[is_valid], segments[is_valid])
        expected.append([ari, mbo, compute_mbo(classes[is_class_valid], segments[is_class_valid])])
    with next(tmp_path.glob("run/logs/*/metrics.csv")).open() as file:
        *_, logged = (row for row in csv.DictReader(file) if row["val/mbo"])
    scores = [float(logged[f"val/{metric}"]) for metric in ("ari", "mbo", "class_mbo")]
    assert scores == pytest.approx(np.nanmean(expected, axis=0), abs=1e-5)


def test_attention_masks_start_as_clusters_of_the_features():
    torch.manual_seed(0)
    ids = torch.randint(3, (8, 6, 6))
    features = torch.randn(3, 64)[ids] + 0.05 * torch.randn(8, 6, 6, 64)
    model = Dinosaur([6, 6, 64], num_slots=8, slot_size=64, decoder_width=8, mask_source="attention").eval()
    predicted_ids = model(features).masks.argmax(dim=1)
    for expected, segments in zip(ids.flatten(1), predicted_ids.flatten(1), strict=True):
        assert all(len(expected[segments == slot].unique()) == 1 for slot in segments.unique())
