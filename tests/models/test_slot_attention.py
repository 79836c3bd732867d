from pathlib import Path
from unittest.mock import ANY

import pytest
import pytorch_lightning as pl
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional
from torch.utils.data import DataLoader

from ocldata.errors import ConfigError
from ocldata.models import MeanBestOverlap, SlotAttentionAutoencoder
from ocldata.prepare.scenes import generate_scene

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf"

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")


def create_small_model(**arguments):
    torch.manual_seed(0)
    defaults = {"num_slots": 3, "width": 8, "kernel_size": 3, "encoder_strides": [2], "decoder_strides": [2]}
    return SlotAttentionAutoencoder(**defaults | arguments)


def create_trainer(directory, **arguments):
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(default_root_dir=directory, accelerator="cpu", **disabled, **arguments)


def create_loader(batches):
    return DataLoader(batches, batch_size=None)


def run_validation(model, directory, batches):
    return create_trainer(directory).validate(model, create_loader(batches), verbose=False)[0]


@pytest.fixture(scope="module")
def data():
    scenes = [generate_scene("val", index) for index in range(6)]
    image = torch.stack([torch.tensor(sample["image.npy.gz"][24:216:12, 64:256:12]) for sample in scenes])
    mask = torch.stack([torch.tensor(sample["mask.npy.gz"][:, 24:216:12, 64:256:12, 0]) for sample in scenes])
    return {"image": image.permute(0, 3, 1, 2) / 127.5 - 1, "mask": mask / 255}


@pytest.mark.parametrize(("channels", "shape"), [(3, (3, 35, 35)), (3, (1, 9, 20)), (3, (3, 1, 1)), (5, (5, 16, 16))])
def test_reconstruction_and_masks_have_the_input_size(channels, shape):
    reconstruction, masks, slots, _ = create_small_model(channels=channels)(torch.rand(2, *shape))
    assert reconstruction.shape == (2, *shape)
    assert slots.shape == (2, 3, 8)
    torch.testing.assert_close(masks.sum(dim=1), torch.ones(2, *shape[1:]))


@pytest.mark.parametrize("learned_slots", [False, True])
def test_training_lowers_the_loss_and_saves_visualizations(tmp_path, data, learned_slots):
    model = create_small_model(learned_slots=learned_slots, learning_rate=0.01)
    before = run_validation(model, tmp_path, [data])["val/loss"]
    create_trainer(tmp_path, max_epochs=1, limit_val_batches=0).fit(model, create_loader([data] * 30))
    assert run_validation(model, tmp_path, [data])["val/loss"] < before / 2
    for split in ("train", "val"):
        assert Image.open(tmp_path / f"slots-{split}.png").size == (6 * 98 + 2, 6 * 98 + 2)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize("learned_slots", [False, True])
@pytest.mark.parametrize("size", [0, 2])
def test_every_parameter_gets_a_gradient_for_ddp(data, learned_slots, size):
    model = create_small_model(learned_slots=learned_slots)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.training_step({"image": data["image"][:size]}, 0)
    loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert gradients.isfinite().all()
    assert gradients.any() == (size > 0)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_layer_loss_is_added_from_layer_loss_from_step(data):
    batch = {"image": data["image"]}
    reconstruction, masks, _, layers = create_small_model().eval()(batch["image"])
    reconstruction_loss = functional.mse_loss(reconstruction, batch["image"])
    layer_loss = sum((masks[:, [k]] * (layers[:, k] - batch["image"]) ** 2).mean() for k in range(3))
    torch.testing.assert_close(
        create_small_model(layer_loss_from_step=1).eval().training_step(batch, 0), reconstruction_loss
    )
    torch.testing.assert_close(
        create_small_model(layer_loss_from_step=0).eval().training_step(batch, 0), reconstruction_loss + layer_loss
    )


def test_metrics_do_not_depend_on_batching_or_mask_format(tmp_path, data):
    model = create_small_model().eval()
    reconstruction, masks, *_ = model(data["image"])
    truth = data["mask"].argmax(dim=1)
    aris = [adjusted_rand_score(t[t > 0], p[t > 0]) for t, p in zip(truth, masks.argmax(dim=1), strict=True)]

    unbatched = run_validation(model, tmp_path, [data])
    assert unbatched["val/ari"] == pytest.approx(sum(aris) / 6, abs=1e-6)
    assert unbatched["val/loss"] == pytest.approx(functional.mse_loss(reconstruction, data["image"]).item())
    uneven = [{name: values[rows] for name, values in data.items()} for rows in (slice(5), slice(5, 6))]
    instances = [{"image": data["image"], "instance_mask": data["mask"][:, 1:].to(torch.uint8)}]
    with_crowd = {"instance_mask": data["mask"], "instance_is_crowd": (torch.arange(11) == 0).expand(6, -1)}
    for batches in (uneven, instances, [{"image": data["image"], **with_crowd}]):
        assert run_validation(model, tmp_path, batches) == pytest.approx(unbatched, abs=1e-6)


def test_clips_are_scored_by_frame_and_whole_without_their_padding(tmp_path, data):
    model, clips = create_small_model().eval(), {name: values.unflatten(0, (2, 3)) for name, values in data.items()}
    segments, truth = model(data["image"]).masks.argmax(dim=1).view(2, 3, 16, 16), clips["mask"].argmax(dim=2)
    expected = run_validation(model, tmp_path, [data]) | {
        "val/video_ari": sum(adjusted_rand_score(t[t > 0], p[t > 0]) for t, p in zip(truth, segments, strict=True)) / 2,
        "val/video_mbo": MeanBestOverlap()(segments, clips["mask"][:, :, 1:]).item(),
    }
    assert run_validation(model, tmp_path, [clips]) == pytest.approx(expected, abs=1e-6)
    padded = {name: torch.cat([values, 0 * values], dim=1) for name, values in clips.items()}
    assert run_validation(model, tmp_path, [padded]) == pytest.approx(expected | {"val/loss": ANY}, abs=1e-6)


def test_validation_loss_is_accumulated_in_float32_with_bfloat16_weights(tmp_path, data):
    model, batch = create_small_model(), {"image": data["image"][:1]}
    trainer = create_trainer(tmp_path, precision="bf16-true")
    once, repeated = (trainer.validate(model, create_loader([batch] * count), verbose=False)[0] for count in (1, 40))
    assert repeated["val/loss"] == pytest.approx(once["val/loss"], rel=1e-5)


def test_void_pixels_are_scored_as_if_they_were_cropped_away(tmp_path, data):
    model = create_small_model().eval()
    void = torch.zeros(6, 1, 16, 16, dtype=torch.bool)
    void[..., 8:] = True
    expected = MeanBestOverlap()(model(data["image"]).masks.argmax(dim=1)[..., :8], data["mask"][:, 1:, :, :8])
    for void_fields in ({"mask": data["mask"] * ~void}, {"ignore_mask": void}):
        assert run_validation(model, tmp_path, [data | void_fields])["val/mbo"] == pytest.approx(expected.item())


@pytest.mark.parametrize("masks", [{}, {"instance_mask": torch.zeros(6, 0, 16, 16, dtype=torch.uint8)}])
def test_without_objects_only_the_loss_is_logged(tmp_path, data, masks):
    scores = create_trainer(tmp_path).test(
        create_small_model(), create_loader([{"image": data["image"], **masks}]), verbose=False
    )
    assert list(scores[0]) == ["test/loss"]
    assert (tmp_path / "slots-test.png").exists()


def test_hydra_instantiated_model_loads_with_weights_only(tmp_path, data):
    model = instantiate(OmegaConf.load(CONFIG_DIRECTORY / "model/slot_attention.yaml"))
    assert model.hparams == SlotAttentionAutoencoder().hparams
    trainer = create_trainer(tmp_path, max_steps=1, limit_val_batches=0)
    trainer.fit(model, create_loader([data]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = SlotAttentionAutoencoder.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True).cpu()
    assert torch.equal(loaded.eval()(data["image"]).masks, model.eval()(data["image"]).masks)


def test_the_learning_rate_warms_up_and_halves():
    setup = create_small_model(learning_rate=1.0, warmup_steps=10, half_life_steps=100).configure_optimizers()
    rate = setup["lr_scheduler"]["scheduler"].lr_lambdas[0]
    assert [rate(0), rate(100), rate(200)] == pytest.approx([0.1, 0.5, 0.25])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"video": torch.zeros(1, 2, 3, 8, 8)}, "needs the field 'image', but the batch has: video"),
        ({"image": torch.zeros(1, 8, 8, 3, dtype=torch.uint8)}, "Normalize"),
        ({"image": torch.zeros(1, 4, 8, 8)}, "model.channels=4"),
        ({"image": torch.zeros(1, 3, 8, 8), "mask": torch.zeros(1, 8, 8)}, r"'mask' as \[1, K, 8, 8\]"),
        ({"image": torch.zeros(1, 3, 8, 8), "mask": torch.zeros(1, 2, 8, 12)}, "Crop it with the image"),
    ],
)
def test_invalid_batch_raises_config_error(batch, message):
    with pytest.raises(ConfigError, match=message):
        create_small_model().validation_step(batch, 0)


@pytest.mark.parametrize(
    ("name", "value"), [("num_slots", 0), ("width", "wide"), ("encoder_strides", 2), ("learning_rate", -1)]
)
def test_invalid_argument_raises_config_error(name, value):
    with pytest.raises(ConfigError, match=f"model.{name}"):
        create_small_model(**{name: value})
