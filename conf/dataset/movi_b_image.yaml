# Single frames of MOVi-B.
defaults:
  - movi_b
  - _movi_frames
  - _self_
