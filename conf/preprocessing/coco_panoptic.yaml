# @package dataset
# As `coco`, with a mask for each thing and stuff segment. Crowds and unlabeled pixels are in `ignore_mask` instead.
defaults:
  - coco@_here_
  - _self_

eval_transforms:
  t05_instances:
    drop_crowds: true
  t10_resize:
    masks: [instance_mask, ignore_mask]
  t20_crop:
    masks: [instance_mask, ignore_mask]
