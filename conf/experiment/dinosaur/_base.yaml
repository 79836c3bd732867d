# @package _global_
# What the experiments of Seitzer et al. 2023 share.
defaults:
  - _self_
  - override /model: dinosaur

encoder: timm/vit_base_patch16_224.dino  # Or a Hugging Face model, such as facebook/dinov2-small.

model:
  feature_shape:
    _target_: ocldata.models.get_feature_shape
    name: ${encoder}
    image_size: 224

dataset:
  global_batch_size: 64
  eval_batch_size: 16
  train_transforms:
    t95_features: &features
      _target_: ocldata.transforms.ModelFeatures
      model:
        _target_: ocldata.models.PatchEncoder
        name: ${encoder}
  eval_transforms:
    t95_features: *features

trainer:
  max_steps: 500000
  gradient_clip_val: 1.0
