# @package _global_
# Finds the objects of generated scenes within minutes on a CPU: up to six, on 32 x 32 pixels. Make the data first:
#   ocldata prepare scenes --output data/scenes && export DATASET_PREFIX=data/scenes
defaults:
  - _self_
  - override /dataset: clevr6

prepare_name: scenes  # Not clevr, which writes the same directory.

dataset:
  global_batch_size: 16
  train_transforms: &small
    t20_resize:
      _target_: ocldata.transforms.Resize  # For datasets other than CLEVR, which lack this key.
      size: 32
  eval_transforms: *small

model:
  learned_slots: true
  kernel_size: 3
  encoder_strides: [1, 1]
  decoder_strides: [2, 2]
  warmup_steps: 50
  half_life_steps: 1500
  layer_loss_from_step: 1000

trainer:
  max_steps: 4000
  gradient_clip_val: 0.05
