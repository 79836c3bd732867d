# Single frames of MOVi-D at 256 x 256.
defaults:
  - movi_d_256
  - _movi_frames
  - _self_
