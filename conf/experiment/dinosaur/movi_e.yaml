# @package _global_
# DINOSAUR on single frames of MOVi-E.
defaults:
  - dinosaur/_movi
  - _self_
  - override /dataset: movi_e_image

model:
  num_slots: 24
