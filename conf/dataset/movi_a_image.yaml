# Single frames of MOVi-A.
defaults:
  - movi_a
  - _movi_frames
  - _self_
