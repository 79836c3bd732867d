# @package _global_
# DINOSAUR on single frames of MOVi-C.
defaults:
  - dinosaur/_movi
  - _self_
  - override /dataset: movi_c_image

model:
  num_slots: 11
