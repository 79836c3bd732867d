from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional

from ocldata.metrics import ARI, ForegroundARI, MatchedIoU, MeanBestOverlap, create_class_masks


def compute_reference_ari(segments, objects, ignore, min_coverage=1):
    is_valid = (objects.sum(0) <= 1) & (objects.sum(0) >= min_coverage) & ~ignore
    labels = np.tensordot(np.arange(1, len(objects) + 1), objects, 1)
    return adjusted_rand_score(labels[is_valid], segments[is_valid])


def compute_reference_ious(segments, objects, ignore):
    is_valid = (objects.sum(0) <= 1) & ~ignore
    predicted = [(segments == label) & is_valid for label in np.unique(segments)]
    present = [mask & is_valid for mask in objects if (mask & is_valid).any()]
    return np.array([[(mask & other).sum() / (mask | other).sum() for other in predicted] for mask in present])


def compute_reference_mbo(*arguments):
    ious = compute_reference_ious(*arguments)
    return ious.max(1).mean() if len(ious) else None


def compute_reference_matched_iou(*arguments):
    ious = compute_reference_ious(*arguments)
    return ious[linear_sum_assignment(-ious)].sum() / len(ious) if len(ious) else None


REFERENCES = {
    ARI: partial(compute_reference_ari, min_coverage=0),
    ForegroundARI: compute_reference_ari,
    MeanBestOverlap: compute_reference_mbo,
    MatchedIoU: compute_reference_matched_iou,
}


def compute_scores(*arguments):
    """ARI, foreground ARI, mBO and matched IoU."""
    return [metric()(*map(torch.as_tensor, arguments)).item() for metric in REFERENCES]


@given(
    seed=st.integers(0, 2**32),
    num_objects=st.integers(0, 4),
    num_segments=st.integers(1, 4),
    side=st.integers(1, 6),
    density=st.sampled_from([0.05, 0.3, 1.0]),
    frames=st.sampled_from([(), (1,), (3,)]),
)
def test_scores_equal_references_for_any_batching(seed, num_objects, num_segments, side, density, frames):
    rng = np.random.default_rng(seed)
    segments = rng.integers(num_segments, size=(3, *frames, side, side + 1))
    objects = rng.random((3, *frames, num_objects, side, side + 1)) < density
    ignore = rng.random(segments.shape) < 0.2
    tensors = torch.tensor(segments), torch.tensor(objects).to(torch.uint8) * 17, torch.tensor(ignore)
    for metric, reference in REFERENCES.items():
        samples = segments, np.moveaxis(objects, -3, 1), ignore
        scores = [score for score in map(reference, *samples, strict=True) if score is not None]
        batched, whole = metric(), metric()
        whole.update(*tensors)
        for rows in (slice(0, 1), slice(1, 1), slice(1, 3)):
            batched.update(*(tensor[rows] for tensor in tensors))
        assert batched.score_sum == whole.score_sum
        assert whole.compute().item() == pytest.approx(np.mean(scores) if scores else np.nan, abs=1e-6, nan_ok=True)


def test_overlapping_and_void_pixels_are_removed_from_both_sides():
    assert compute_scores([[[0, 0, 0, 1, 1]]], [[[[1, 1, 1, 0, 0]], [[0, 0, 1, 1, 1]]]]) == [1, 1, 1, 1]
    segments, objects = [[[0, 0, 0, 1, 1]]], [[[[1, 1, 0, 0, 0]], [[0, 0, 0, 1, 1]]]]
    assert compute_scores(segments, objects)[2] == pytest.approx((2 / 3 + 1) / 2)
    for ignore in ([[[0, 0, 1, 0, 0]]], [[[[0, 0, 1, 0, 0]]]]):
        assert compute_scores(segments, objects, ignore) == [1, 1, 1, 1]


def test_an_empty_image_scores_one_in_foreground_ari_and_is_skipped_in_iou():
    objects = [[[[1, 1, 0, 0]], [[0, 0, 1, 1]]], [[[0] * 4]] * 2]
    # In the first image, one segment covers both objects, so one of them is unmatched.
    assert compute_scores([[[0, 0, 0, 0]], [[0, 0, 1, 1]]], objects) == [0, 0.5, 0.5, 0.25]


def test_swapped_identities_lower_only_the_scores_of_clips():
    frame = [[[1, 1, 0, 0]], [[0, 0, 1, 1]]]
    segments = [[[0, 0, 1, 1]], [[1, 1, 0, 0]]]
    assert compute_scores(segments, [frame, frame]) == [1, 1, 1, 1]
    assert compute_scores([segments], [[frame, frame]]) == pytest.approx([-1 / 6, -1 / 6, 1 / 3, 1 / 3])


@pytest.mark.parametrize("frames", [(), (2,)])
def test_predictions_are_resized_to_the_masks(frames):
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(2, *frames, 4, 3, 5, generator=generator)
    objects = torch.rand(2, *frames, 3, 13, 21, generator=generator) < 0.3
    scores = {}
    for mode, predictions in (("bilinear", masks), ("nearest-exact", masks.argmax(-3))):
        resized = functional.interpolate(masks.flatten(0, -4), (13, 21), mode=mode).argmax(1)
        scores[mode] = compute_scores(predictions, objects)
        assert scores[mode] == compute_scores(resized.view(2, *frames, 13, 21), objects)
    assert scores["bilinear"] != scores["nearest-exact"]


def test_class_masks_merge_instances_and_give_overlaps_to_the_highest_category():
    objects = torch.tensor([[[[1, 1, 0, 0, 0]], [[0, 1, 1, 0, 0]], [[1, 0, 0, 1, 0]], [[0, 0, 0, 0, 0]]]])
    classes = create_class_masks(objects, torch.tensor([[9, 0, 9, 0]], dtype=torch.uint8))
    assert [mask for mask in classes[0, :, 0].tolist() if any(mask)] == [[0, 0, 1, 0, 0], [1, 1, 0, 1, 0]]
    assert torch.equal(create_class_masks(objects[:, None], torch.tensor([[9, 0, 9, 0]])), classes[:, None])


def test_ari_is_exact_on_a_large_image_under_autocast():
    rng = np.random.default_rng(0)
    truth = (rng.random((700, 700)) < 0.02).astype(int)
    segments = truth ^ (rng.random(truth.shape) < 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        score = ForegroundARI()(torch.tensor(segments)[None], torch.tensor(np.stack([truth == 0, truth == 1]))[None])
    assert score.item() == pytest.approx(adjusted_rand_score(truth.ravel(), segments.ravel()), abs=1e-6)


def test_only_overlap_penalizes_segments_that_cover_background():
    segments = torch.tensor([[[4, 4, 2, 2]]])
    objects = torch.tensor([[[[1, 0, 0, 0]], [[0, 0, 1, 1]], [[0, 0, 0, 0]]]])
    assert ForegroundARI()(segments, objects) == 1
    assert MeanBestOverlap()(segments, objects) == 0.75


@pytest.mark.parametrize(("metric", "reference"), REFERENCES.items())
def test_negative_and_large_segment_ids_are_scored(metric, reference):
    rng = np.random.default_rng(0)
    segments = rng.choice([-1, 0, 3, 2**40], (8, 8))
    objects = rng.integers(3, size=(8, 8)) == np.arange(1, 3)[:, None, None]
    score = metric()(torch.tensor(segments)[None], torch.tensor(objects)[None])
    assert score.item() == pytest.approx(reference(segments, objects, np.zeros((8, 8), bool)), abs=1e-6)


def test_scores_stay_exact_in_a_bfloat16_model():
    metric = MeanBestOverlap().to(torch.bfloat16)
    for _ in range(300):
        metric.update(torch.tensor([[[0, 0, 0]]]), torch.tensor([[[[1, 0, 0]]]]))
    assert metric.compute().item() == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4, 4), (1, 2, 4, 4)], r"\[2, 4, 4\] and \[1, 2, 4, 4\]"),
        ([(1, 3, 4, 4), (1, 2, 4, 4)], "float masks"),
        ([(1, 3, 4, 4), (1, 2, 5, 4, 4)], "T after N"),
        ([(1, 4, 4), (1, 2, 4, 4), (4, 4)], r"ignore \[1, 4, 4\]"),
    ],
)
def test_mismatched_shapes_raise_value_error(shapes, message):
    with pytest.raises(ValueError, match=message):
        ForegroundARI().update(*(torch.zeros(shape, dtype=torch.int64) for shape in shapes))
