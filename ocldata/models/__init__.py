"""Reference models, and their metrics."""

from ocldata.metrics import ForegroundARI, MeanBestOverlap
from ocldata.models.dinosaur import Dinosaur
from ocldata.models.patch_encoder import PatchEncoder, get_feature_shape
from ocldata.models.slot_attention import SlotAttentionAutoencoder
from ocldata.models.slot_mixture import SlotMixture
from ocldata.models.sparse_segmenter import SparseSegmenter

__all__ = [
    "Dinosaur",
    "ForegroundARI",
    "MeanBestOverlap",
    "PatchEncoder",
    "SlotAttentionAutoencoder",
    "SlotMixture",
    "SparseSegmenter",
    "get_feature_shape",
]
