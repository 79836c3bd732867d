"""Metrics for object discovery, for images and clips, by the rules that published scores follow."""

from ocldata.metrics.contingency import compute_segments, create_class_masks
from ocldata.metrics.segmentation import ARI, ForegroundARI, MatchedIoU, MeanBestOverlap

__all__ = ["ARI", "ForegroundARI", "MatchedIoU", "MeanBestOverlap", "compute_segments", "create_class_masks"]
