# @package _global_
# DINOSAUR on COCO. It is scored without crowds, on masks of 320 x 320.
defaults:
  - dinosaur/_base
  - _self_
  - override /dataset: coco

dataset:
  eval_transforms:
    t05_instances:
      boxes: null
      drop_crowds: true  # Refuses shards that do not mark them.
    t10_resize: {masks: [], boxes: []}
    t20_crop: {masks: [], boxes: []}
    t22_resize_masks:
      _target_: ocldata.transforms.Resize
      size: 320
      images: []
      masks: [instance_mask]
    t24_crop_masks:
      _target_: ocldata.transforms.CenterCrop
      size: 320
      images: []
      masks: [instance_mask]

trainer:
  num_sanity_val_steps: 1  # Shards without crowd flags are then refused before training.
