# @package _global_
# DINOSAUR on Pascal VOC, with random crops. It is scored without void pixels, on masks of 320 x 320.
defaults:
  - dinosaur/_base
  - _self_
  - override /dataset: voc2012_trainaug

dataset:
  train_transforms:
    t20_crop:
      _target_: ocldata.transforms.RandomCrop
  eval_transforms:
    t05_rename:
      mapping: {segmentation-class: class_mask}
    t10_resize: {masks: []}
    t20_crop: {masks: []}
    t22_resize_masks:
      _target_: ocldata.transforms.Resize
      size: 320
      images: []
      masks: [mask, class_mask]
    t24_crop_masks:
      _target_: ocldata.transforms.CenterCrop
      size: 320
      images: []
      masks: [mask, class_mask]
    t32_one_hot_classes:
      _target_: ocldata.transforms.OneHotMasks
      field: class_mask
      classes: 21
      void: 255
  dtypes:
    mask: uint8

model:
  num_slots: 6

trainer:
  max_steps: 300000
  check_val_every_n_epoch: 50
