# @package _global_
# MOVi's frames are enlarged to 224 x 224. They are scored one by one, on the stored masks.
defaults:
  - _base
  - _self_

encoder: timm/vit_small_patch8_224.dino

dataset:
  train_transforms: &transforms
    t10_resize:
      _target_: ocldata.transforms.Resize
      size: 224
      interpolation: bicubic
    t90_normalize:
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
  eval_transforms: *transforms

model:
  slot_size: 128
  decoder_width: 1024
