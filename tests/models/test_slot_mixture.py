import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from sklearn.metrics import adjusted_rand_score

from ocldata.config.search_path import SHIPPED_CONFIG_DIRECTORY
from ocldata.models import SlotMixture
from ocldata.models.mixture_layers import GRID_SIZE, cluster_points, create_positions
from ocldata.prepare.scenes import generate_scene


def generate_batch(split, count):
    scenes = [generate_scene(split, index) for index in range(count)]
    images = np.stack([scene["image.npy.gz"][24:216:3, 64:256:3] for scene in scenes])
    labels = np.stack([scene["mask.npy.gz"][:, 24:216:3, 64:256:3, 0].argmax(axis=0) for scene in scenes])
    return torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, labels


def compute_foreground_ari(segments, labels):
    return np.mean([adjusted_rand_score(t[t > 0], p[t > 0]) for t, p in zip(labels, segments, strict=True)])


def test_training_separates_objects_in_held_out_scenes():
    torch.manual_seed(0)
    (train_images, _), (images, labels) = generate_batch("train", 32), generate_batch("val", 8)
    model = SlotMixture()
    untrained_ari = compute_foreground_ari(model(images).masks.argmax(dim=1).numpy(), labels)
    setup = model.configure_optimizers()
    optimizer = setup["optimizer"]
    for batch in train_images.split(4) * 15:
        optimizer.zero_grad()
        model.compute_losses(batch)[0].backward()
        model.on_before_optimizer_step(optimizer)
        optimizer.step()
        setup["lr_scheduler"]["scheduler"].step()
    segments = model(images).masks.argmax(dim=1).numpy()
    assert compute_foreground_ari(segments, labels) > max(0.6, untrained_ari + 0.1)
    assert (segments[labels == 0] == 0).mean() > 0.95


def test_surplus_slots_do_not_split_a_cluster():
    positions = create_positions(GRID_SIZE, GRID_SIZE, torch.device("cpu"))
    centers = torch.tensor([[-0.5, -0.5], [0.5, 0.25]])
    weights = ((positions - centers[..., None]).abs().amax(dim=1) < 0.25).any(dim=0).float()
    points = torch.cat([torch.zeros(8, GRID_SIZE**2), 4 * positions])
    clusters = cluster_points(points[None], weights[None, None], slot_count=6, iterations=6)
    masses, indices = clusters.masses[0, :, 0].topk(2)
    assert masses.tolist() == pytest.approx([64, 64], abs=1)
    assert torch.cdist(centers, clusters.positions[0, indices]).amin(dim=1).max() < 0.01


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [({}, (3, 35, 35)), ({"iterations": 1}, (1, 9, 20)), ({"num_slots": 1}, (3, 1, 1)), ({"channels": 5}, (5, 8, 8))],
)
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "bf16-true"])
def test_outputs_have_the_input_size_and_every_parameter_gets_a_gradient(arguments, shape, precision):
    torch.manual_seed(0)
    model, images = SlotMixture(width=8, **arguments), torch.rand(2, *shape)
    model.to(torch.bfloat16 if precision == "bf16-true" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
        reconstruction, masks, slots, _ = model(images)
        loss, _ = model.compute_losses(images)
    loss.backward()
    assert reconstruction.shape == images.shape and slots.shape == (2, model.hparams["num_slots"], 8)
    torch.testing.assert_close(masks.sum(dim=1), torch.ones(2, *shape[1:]))
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_config_has_the_default_arguments():
    config = OmegaConf.load(SHIPPED_CONFIG_DIRECTORY / "model/slot_mixture.yaml")
    assert config == {"_target_": "ocldata.models.SlotMixture", **SlotMixture().hparams}
