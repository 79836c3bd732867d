import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError
from tests.support.transform_checks import assert_same_distribution


def create_batch(shape):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return {"image": images, "label": torch.arange(len(images), dtype=torch.uint8)}


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
@pytest.mark.parametrize("shape", [(4, 3, 9, 14), (3, 2, 1, 8, 8), (2, 3, 1, 1), (1, 3, 6, 6), (4, 3, 64, 64)])
def test_values_match_torchvision(name, shape):
    transform, batch = getattr(T, name)(num_classes=5), create_batch(shape)
    for seed in range(5):
        result = transform.apply(dict(batch), seed)
        (rng := np.random.default_rng(seed)).random()
        weight, window = transform.draw_mixing(rng, shape[-2:])
        top, left, height, width = window or (0, 0, 0, 0)
        parameters = {"lam": weight, "lam_adjusted": weight, "box": (left, top, left + width, top + height)}
        reference = getattr(v2, name)(num_classes=5)
        reference.make_params = lambda _, parameters=parameters: parameters
        images = tv_tensors.Video(batch["image"]) if len(shape) == 5 else batch["image"]
        expected = reference(images, batch["label"].long())
        assert torch.equal(result["image"], expected[0]) and torch.equal(result["label"], expected[1])
    assert torch.equal(batch["image"], create_batch(shape)["image"])


@pytest.mark.parametrize(
    ("transform", "reference"),
    [
        (T.MixUp(alpha=0.4, num_classes=2), v2.MixUp(alpha=0.4, num_classes=2)),
        (T.CutMix(alpha=2.0, num_classes=2), v2.CutMix(alpha=2.0, num_classes=2)),
        (
            T.MixUpOrCutMix(mixup_alpha=0.2, cutmix_p=0.7, num_classes=2),
            v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=2), v2.CutMix(num_classes=2)], [0.3, 0.7]),
        ),
    ],
)
def test_distribution_matches_torchvision(transform, reference):
    def measure(images, labels):
        return torch.cat([images[0, 0, ::3, ::4].flatten(), labels[0]]).numpy().round(4)

    images, labels = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 10, 15), torch.arange(2)
    results = [transform.apply({"image": images, "label": labels}, seed) for seed in range(400)]
    torch.manual_seed(0)
    expected = [measure(*reference(images, labels)) for _ in results]
    assert_same_distribution([measure(one["image"], one["label"]) for one in results], expected)


def test_labels_become_probabilities_in_unmixed_batches_and_can_be_mixed_again():
    batch = create_batch((3, 3, 4, 4))
    unmixed = T.MixUp(num_classes=3, p=0).apply(dict(batch), 0)
    assert torch.equal(unmixed["label"], torch.eye(3)) and torch.equal(unmixed["image"], batch["image"])
    assert torch.equal(T.MixUp().apply(unmixed, 1)["label"], T.MixUp(num_classes=3).apply(batch, 1)["label"])


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"alpha": 0}, {}, "'alpha'"),
        ({}, {}, "needs 'num_classes'"),
        ({"num_classes": 2}, {}, "holds 2, but 'num_classes' is 2"),
        ({"num_classes": 3}, {"label": ["a", "b", "c"]}, "field 'label' is a list"),
        ({"num_classes": 3}, {"label": torch.ones(3, 4)}, r"probabilities \[B,3\]"),
        ({"num_classes": 3}, {"image": torch.ones(3, 4, 4, 3).byte()}, "the output of Normalize"),
    ],
)
def test_invalid_arguments_and_batches(options, changes, message):
    with pytest.raises((ConfigError, SampleError), match=message):
        T.CutMix(**options).apply(create_batch((3, 3, 4, 4)) | changes, 0)
