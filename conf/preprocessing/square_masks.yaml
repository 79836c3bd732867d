# @package dataset
# As `square`. Evaluation adds one-hot masks from ids, background first.
# Masks that hold 255 need `void` or `binary`, which the square_masks_* configs set.
train_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 128
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 128
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: 0.5
    std: 0.5

eval_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 128
    masks: [mask]
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 128
    masks: [mask]
  t30_one_hot:
    _target_: ocldata.transforms.OneHotMasks
    field: mask
    classes: auto
    void: null
    binary: false
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: 0.5
    std: 0.5

dtypes:
  mask: float32
collate: pad
