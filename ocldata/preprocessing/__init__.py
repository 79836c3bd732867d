"""Plain callables for `SimpleTransform` and `Map`, with OCLF's names. None of them mutates its input."""

from ocldata.preprocessing.boxes import AddEmptyBboxes, CanonicalizeBboxes, RescaleBboxes
from ocldata.preprocessing.fields import AddImageSize, CheckFormat, DropEntries, RandomSample, RenameFields
from ocldata.preprocessing.instances import (
    AddEmptyMasks,
    AddSegmentationMaskFromInstanceMask,
    ConvertCocoStuff164kMasks,
    InstanceMasksToDenseMasks,
    VOCInstanceMasksToDenseMasks,
)
from ocldata.preprocessing.masks import DenseMaskToTensor, IntegerToOneHotMask, MaskToTensor, MultiMaskToTensor
from ocldata.preprocessing.tensors import (
    Denormalize,
    FlowToTensor,
    NormalizeVideo,
    OrigCenterCrop,
    ResizeNearestExact,
    ToSingleFrameVideo,
    VideoToTensor,
)

__all__ = [
    "AddEmptyBboxes",
    "AddEmptyMasks",
    "AddImageSize",
    "AddSegmentationMaskFromInstanceMask",
    "CanonicalizeBboxes",
    "CheckFormat",
    "ConvertCocoStuff164kMasks",
    "Denormalize",
    "DenseMaskToTensor",
    "DropEntries",
    "FlowToTensor",
    "InstanceMasksToDenseMasks",
    "IntegerToOneHotMask",
    "MaskToTensor",
    "MultiMaskToTensor",
    "NormalizeVideo",
    "OrigCenterCrop",
    "RandomSample",
    "RenameFields",
    "RescaleBboxes",
    "ResizeNearestExact",
    "ToSingleFrameVideo",
    "VOCInstanceMasksToDenseMasks",
    "VideoToTensor",
]
