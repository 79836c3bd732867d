# @package dataset
# DeiT (Touvron et al., 2021), with torchvision's RandAugment. Training labels become probabilities.
fields: [label]

train_transforms:
  t10_crop:
    _target_: ocldata.transforms.RandomResizedCrop
    size: 224
    interpolation: bicubic
  t20_flip:
    _target_: ocldata.transforms.RandomHorizontalFlip
  t30_augment:
    _target_: ocldata.transforms.RandAugment
    num_ops: 2
    magnitude: 9
    interpolation: bilinear
    fill: [124, 116, 104]
  t90_normalize: &normalize
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
  t95_erase:
    _target_: ocldata.transforms.RandomErasing
    p: 0.25
    value: random
  t99_mix:
    _target_: ocldata.transforms.MixUpOrCutMix
    mixup_alpha: 0.8
    cutmix_alpha: 1.0
    num_classes: ${ocldata.class_count:}  # Set it for a dataset without class names.

eval_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 256
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
  t90_normalize: *normalize
