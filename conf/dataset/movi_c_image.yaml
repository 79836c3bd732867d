# Single frames of MOVi-C.
defaults:
  - movi_c
  - _movi_frames
  - _self_
