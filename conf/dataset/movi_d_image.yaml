# Single frames of MOVi-D.
defaults:
  - movi_d
  - _movi_frames
  - _self_
