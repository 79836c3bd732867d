import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from ocldata import transforms as T
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import DeferredColumn
from ocldata.errors import ConfigError, SampleError
from tests.support.transform_checks import (
    SHAPES,
    apply_to_samples,
    assert_same_distribution,
    create_sample,
    create_seeds,
)


def normalize_samples(shapes):
    batch = ColumnBatch.from_samples([create_sample(shapes[row % len(shapes)], row) for row in range(6)])
    return T.Normalize().apply_batch(batch, create_seeds(6))


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("value", [0.5, (1, 2, 3), "random"])
def test_deferred_and_eager_results_match_torchvision(case, value):
    value = (1,) if case == "gray" and value == (1, 2, 3) else value
    transform, batch, seeds = T.RandomErasing(0.8, value=value), normalize_samples(SHAPES[case]), create_seeds(6)
    deferred, samples = transform.apply_batch(batch, seeds)["image"], list(batch)
    assert isinstance(deferred, DeferredColumn)
    eager = apply_to_samples(transform, samples, seeds)
    for row, (result, original) in enumerate(zip(deferred, batch["image"], strict=True)):
        assert torch.equal(eager[row]["image"], result) and torch.equal(samples[row]["image"], original)
        window = transform.draw_windows(np.array([result.shape[-2:]]), seeds[row : row + 1])[0].tolist()
        first_frame = result.reshape(-1, *result.shape[-3:])[0]
        fill = v2.functional.crop(first_frame, *window) if value == "random" else torch.tensor(value).view(-1, 1, 1)
        assert torch.equal(result, v2.functional.erase(original, *window, fill))


@pytest.mark.parametrize("options", [{}, {"p": 1, "scale": (0.5, 1), "ratio": (2, 9), "value": "random"}])
def test_distribution_matches_torchvision(options):
    def measure(image):
        rows, columns = ((image[0] != 9).any(dim=axis).int() for axis in (1, 0))
        return [rows.argmax(), rows.sum(), columns.argmax(), columns.sum(), image.min()]

    image, reference = torch.full((3, 20, 30), 9.0), v2.RandomErasing(**options)
    results = apply_to_samples(T.RandomErasing(**options), [{"image": image}] * 500, create_seeds(500))
    torch.manual_seed(0)
    assert_same_distribution([measure(one["image"]) for one in results], [measure(reference(image)) for _ in results])


def test_invalid_arguments_and_fields():
    for options in ({"p": 2}, {"scale": (0.5, 2)}, {"ratio": (0, 1)}, {"value": "noise"}):
        with pytest.raises(ConfigError, match=f"'{next(iter(options))}'"):
            T.RandomErasing(**options)
    with pytest.raises(SampleError, match="after Normalize"):
        T.RandomErasing().apply(create_sample((4, 4, 3)), 0)
    with pytest.raises(SampleError, match="has 3 channels, but 'value' has 2"):
        T.RandomErasing(value=(1, 2)).apply_batch(normalize_samples(SHAPES["dense"]), create_seeds(6))
