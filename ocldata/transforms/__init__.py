"""Transforms on samples and batches."""

from ocldata.operators import ColumnBatch, Expansion, FieldSpec, Filter, Operator, Step, Transform
from ocldata.transforms.affine import RandomAffine, RandomRotation, RandomVerticalFlip
from ocldata.transforms.callables import Map, SimpleTransform
from ocldata.transforms.color import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from ocldata.transforms.erasing import RandomErasing
from ocldata.transforms.fields import DuplicateFields, Rename, Select
from ocldata.transforms.flow import DequantizeFlow
from ocldata.transforms.geometry import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize
from ocldata.transforms.instances import RemoveEmptyInstances
from ocldata.transforms.masks import BoxesFromMasks, CocoInstances, MasksFromChannels, OneHotMasks
from ocldata.transforms.mixing import CutMix, MixUp, MixUpOrCutMix
from ocldata.transforms.model_features import ModelFeatures
from ocldata.transforms.multi_view import MultiView
from ocldata.transforms.normalize import Normalize
from ocldata.transforms.packing import PackSequences
from ocldata.transforms.padding import Pad
from ocldata.transforms.points import RandomRotatePoints, RandomScalePoints, RemapLabels, Voxelize
from ocldata.transforms.policies import RandAugment, TrivialAugmentWide
from ocldata.transforms.purity import pure
from ocldata.transforms.slices import SampleConsecutive, SampleSlices, SpatialSlidingWindow, SplitConsecutive
from ocldata.transforms.torchvision_transform import TorchvisionTransform
from ocldata.transforms.video import DecodeRandomStridedWindow, DecodeRandomWindow, VideoDecoder

__all__ = [
    "BoxesFromMasks",
    "CenterCrop",
    "CocoInstances",
    "ColorJitter",
    "ColumnBatch",
    "CutMix",
    "DecodeRandomStridedWindow",
    "DecodeRandomWindow",
    "DequantizeFlow",
    "DuplicateFields",
    "Expansion",
    "FieldSpec",
    "Filter",
    "GaussianBlur",
    "Map",
    "MasksFromChannels",
    "MixUp",
    "MixUpOrCutMix",
    "ModelFeatures",
    "MultiView",
    "Normalize",
    "OneHotMasks",
    "Operator",
    "PackSequences",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotatePoints",
    "RandomRotation",
    "RandomScalePoints",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RemapLabels",
    "RemoveEmptyInstances",
    "Rename",
    "Resize",
    "SampleConsecutive",
    "SampleSlices",
    "Select",
    "SimpleTransform",
    "SpatialSlidingWindow",
    "SplitConsecutive",
    "Step",
    "TorchvisionTransform",
    "Transform",
    "TrivialAugmentWide",
    "VideoDecoder",
    "Voxelize",
    "pure",
]
