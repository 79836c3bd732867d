"""Metrics that compare an unsupervised segmentation with ground-truth objects."""

import torch
from torch import Tensor
from torchmetrics import Metric
lazy from scipy.optimize import linear_sum_assignment

from ocldata.metrics.contingency import count_intersections

# Scores are summed in fixed point. The sum is then the same for any batches and ranks, and does not follow
# `model.to(torch.bfloat16)`, under which a float state would stop growing at 256.
_FIXED_POINT_SCALE = 2**32


class SegmentationMetric(Metric):
    """A mean over images or clips, and NaN if none was scored. All frames of a clip are scored as one image."""

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    score_sum: Tensor
    sample_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("score_sum", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("sample_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, segments: Tensor, objects: Tensor, ignore: Tensor | None = None) -> None:
        """Accumulate the scores of a batch. For clips, every argument has the axis T after N.

        Ignored pixels and those of several objects are removed from both the objects and the segments.

        Args:
            segments: Predicted ids [N,h,w], or floating-point soft masks [N,S,h,w]. They are resized to `objects`:
                ids by nearest neighbor, soft masks bilinearly before the argmax.
            objects: Ground-truth masks without the background, [N,K,H,W]. Nonzero is inside; an empty mask is padding.
            ignore: Pixels to exclude, [N,H,W] or [N,1,H,W].
        """
        self.add_contingency(count_intersections(segments, objects, ignore))

    def add_contingency(self, contingency: Tensor) -> None:
        """Accumulate a result of `count_intersections`, which several metrics can share."""
        scores = self._compute_scores(contingency)
        self.score_sum += int((scores * _FIXED_POINT_SCALE).round().long().sum())
        self.sample_count += len(scores)
        self._computed = None  # torchmetrics caches the result of `compute` until the next `update`.

    def compute(self) -> Tensor:
        return self.score_sum / self.sample_count / _FIXED_POINT_SCALE

    def _compute_scores(self, contingency: Tensor) -> Tensor:
        """One value for each sample that counts in the mean."""
        raise NotImplementedError


class ARI(SegmentationMetric):
    """The adjusted Rand index, with the background as one more cluster."""

    def _compute_scores(self, contingency: Tensor) -> Tensor:
        joint_pairs = _count_pairs(contingency).sum((1, 2))
        true_pairs, predicted_pairs = _count_pairs(contingency.sum(2)).sum(1), _count_pairs(contingency.sum(1)).sum(1)
        expected = true_pairs * predicted_pairs / _count_pairs(contingency.sum((1, 2)))
        maximum = (true_pairs + predicted_pairs) / 2
        # Full agreement is 0/0 for a single cluster or no pixels; it scores 1, as in scikit-learn.
        return torch.where(joint_pairs == maximum, 1.0, (joint_pairs - expected) / (maximum - expected))


class ForegroundARI(ARI):
    """The adjusted Rand index over the pixels of objects. An image without objects scores 1."""

    def _compute_scores(self, contingency: Tensor) -> Tensor:
        return super()._compute_scores(contingency[:, 1:])


class MeanBestOverlap(SegmentationMetric):
    """Each object's highest IoU with any segment, averaged over the objects. An image without objects is skipped."""

    def _compute_scores(self, contingency: Tensor) -> Tensor:
        return torch.tensor([iou.amax(1).mean() for iou in _compute_ious(contingency)], dtype=torch.float64)


class MatchedIoU(SegmentationMetric):
    """The objects' mean IoU under the best one-to-one (Hungarian) matching with segments.

    An unmatched object scores 0. An image without objects is skipped.
    """

    def _compute_scores(self, contingency: Tensor) -> Tensor:
        ious = [iou.numpy() for iou in _compute_ious(contingency)]
        scores = [iou[linear_sum_assignment(iou, maximize=True)].sum() / len(iou) for iou in ious]
        return torch.tensor(scores, dtype=torch.float64)


def _compute_ious(contingency: Tensor) -> list[Tensor]:
    """For each sample with an object, the IoU of its non-empty objects (rows) and its segments (columns)."""
    intersections = contingency[:, 1:]
    areas = intersections.sum(2)
    ious = intersections / (areas[:, :, None] + contingency.sum(1, keepdim=True) - intersections)
    return [iou[is_present] for iou, is_present in zip(ious, areas > 0, strict=True) if is_present.any()]


def _count_pairs(count: Tensor) -> Tensor:
    return count * (count - 1) / 2
