"""Merge adjacent operators that do less work together, such as a resize and the crop after it."""

from dataclasses import replace

from ocldata import transforms
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.operators.chain import fuse_nodes
from ocldata.transforms.color_operator import DeferredFlipOperator, FusedColorOperator
from ocldata.transforms.geometry import FlipNormalizeOperator

_QUEUEABLE_TYPES = {
    *(transforms.RandomResizedCrop, transforms.RandomHorizontalFlip, transforms.Normalize, transforms.RandomErasing),
    *(transforms.ColorJitter, transforms.RandomGrayscale, transforms.GaussianBlur, transforms.RandomSolarize),
    *(transforms.RandAugment, transforms.TrivialAugmentWide),
    *(DeferredFlipOperator, FlipNormalizeOperator, FusedColorOperator),
}
"""Their Python looks at the shapes of uint8 arrays, never at the values. A subclass might."""


def fuse_operators(plan: ExecutionPlan) -> ExecutionPlan:
    return replace(plan, stages=tuple(one if one.kind == "stream" else _fuse_stage(one) for one in plan.stages))


def _fuse_stage(stage: Stage) -> Stage:
    nodes = fuse_nodes(stage.nodes)
    is_queueable = len(nodes) > 1 and all(type(node.transform) in _QUEUEABLE_TYPES for node in nodes)
    return replace(stage, nodes=nodes, queues_kernels=is_queueable)
