# @package dataset
# As `coco`, with a mask for each class in the crop. Unlabeled pixels are in `ignore_mask`.
defaults:
  - coco@_here_
  - _self_

eval_transforms:
  t05_instances: null
  t10_resize:
    masks: [stuffthings_mask]
    boxes: []
  t20_crop:
    masks: [stuffthings_mask]
    boxes: []
  t30_classes:
    _target_: ocldata.transforms.Map
    transform:
      _target_: ocldata.preprocessing.ConvertCocoStuff164kMasks
      output_key: instance_mask
      drop_stuff: false
    fields: [stuffthings_mask]
    batch_transform: false
  t40_masks:
    _target_: ocldata.transforms.SimpleTransform
    transforms:
      instance_mask: {_target_: ocldata.preprocessing.MaskToTensor}
      ignore_mask: {_target_: ocldata.preprocessing.MaskToTensor}
    batch_transform: false
