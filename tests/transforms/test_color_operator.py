import numpy as np
import pytest

from ocldata.core.batch import ColumnBatch
from ocldata.datasets import DummyDataModule
from ocldata.errors import SampleError
from ocldata.transforms import ColorJitter, GaussianBlur, Normalize, RandAugment, RandomGrayscale, RandomSolarize
from ocldata.transforms.color_operator import DeferredFlipOperator
from ocldata.transforms.geometry import RandomHorizontalFlip
from tests.support import transform_checks as checks


def test_fusion_changes_no_value():
    chain = [GaussianBlur(5, p=0.5), ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.5), RandomGrayscale(0.3), RandomSolarize(128)]
    seeds = checks.create_seeds(4 * 40).reshape(4, 40)
    samples = expected = [checks.create_sample((9 + row % 3, 12, 3), row) for row in range(40)]
    for transform, own_seeds in zip(chain, seeds, strict=True):
        expected = checks.apply_to_samples(transform, expected, own_seeds)
    fused = chain[0].fuse(chain[1]).fuse(chain[2]).fuse(chain[3])
    np.testing.assert_equal(checks.apply_to_samples(fused, samples, seeds), expected)
    with pytest.raises(SampleError, match="1 or 3 channels for ColorJitter"):
        checks.apply_to_samples(fused, [checks.create_sample((9, 9, 4))], seeds[:, :1])


@pytest.mark.parametrize("ending", [[], [Normalize()]])
def test_deferring_a_flip_changes_no_value(ending):
    flip = RandomHorizontalFlip(masks="mask", boxes="boxes")
    chain = [flip, ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.7), GaussianBlur(9, p=0.5), *ending]
    seeds = checks.create_seeds(len(chain) * 20).reshape(-1, 20)
    samples = expected = [checks.create_sample((9, 20 + row % 3, 3), row) for row in range(20)]
    for transform, own_seeds in zip(chain, seeds, strict=True):
        expected = checks.apply_to_samples(transform, expected, own_seeds)
    fused = DeferredFlipOperator.create(flip, chain[1])
    for following in chain[2:]:
        fused = fused.fuse(following)
    for result, sample in zip(checks.apply_to_samples(fused, samples, seeds), expected, strict=True):
        for field, value in sample.items():
            np.testing.assert_array_equal(result[field], value)
    assert (fused.fuse(RandomGrayscale()) is None) == bool(ending)
    assert DeferredFlipOperator.create(flip, RandAugment()) is None


def test_only_builtin_color_operators_with_the_same_fields_are_fused():
    class Custom(RandomGrayscale):
        def apply_batch(self, batch, seeds):
            return batch

    assert Custom().fuse(RandomGrayscale()) is None
    for following in (Custom(), RandomGrayscale(images="other"), RandAugment(), Normalize()):
        assert RandomGrayscale().fuse(following) is None


def test_unchanged_rows_are_not_copied():
    batch, seeds, gray = (
        ColumnBatch({"image": np.ones((20, 4, 4, 3), np.uint8)}),
        checks.create_seeds(20),
        RandomGrayscale(0.5),
    )
    is_copied = gray.apply_batch(batch, seeds)["image"].addresses != batch["image"].to_ragged().addresses
    np.testing.assert_array_equal(is_copied, gray.draw_parameters(seeds)["is_applied"])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), r"field 'image' is float32 \[8, 8, 3\]; expected uint8"),
        (np.zeros((8, 8, 3), np.uint16), "expected uint8"),
        (np.zeros((3, 8, 8), np.float32), "before Normalize"),
        (np.zeros((8, 8, 4), np.uint8), "1 or 3 channels"),
        (np.zeros((8, 8), np.uint8), "an image or a video"),
        (np.zeros((8, 0, 3), np.uint8), "an image or a video"),
        ("text", "holds str"),
    ],
)
def test_invalid_images_are_rejected_whatever_the_draw(image, message):
    with pytest.raises(SampleError, match=message):
        ColorJitter(0.4, p=0).apply({"image": image}, 0)


def test_loader_results_do_not_depend_on_workers_or_batch_size():
    def load_images(**options):
        chain = [RandomHorizontalFlip(), ColorJitter(0.4, hue=0.1), GaussianBlur(5, p=0.5), RandAugment(), Normalize()]
        datamodule = DummyDataModule(
            {"image": [20, 24, 3]},
            {"image": "image"},
            train_size=16,
            train_transforms=dict(enumerate(chain)),
            **options,
        )
        images = {
            k: v
            for batch in datamodule.train_dataloader()
            for k, v in zip(batch["__key__"], batch["image"].numpy(), strict=True)
        }
        datamodule.close()
        return images

    np.testing.assert_equal(load_images(batch_size=8, num_workers=2), load_images(batch_size=1, num_workers=0))
