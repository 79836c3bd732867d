# @package dataset
# The short side at 224, the middle square, ImageNet's scaling. Evaluation adds uint8 masks, boxes and categories.
train_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
  t50_flip:
    _target_: ocldata.transforms.RandomHorizontalFlip
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

eval_transforms:
  t05_instances:
    _target_: ocldata.transforms.CocoInstances
    is_crowd: null  # instance_is_crowd delivers the crowds, and their flags
    drop_crowds: auto  # where the shards mark them
    requested_fields: ${oc.select:...fields,null}
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
    masks: [instance_mask]
    boxes: [instance_bbox]
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
    masks: [instance_mask]
    boxes: [instance_bbox]
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
