# Single frames of MOVi-A at 256 x 256.
defaults:
  - movi_a_256
  - _movi_frames
  - _self_
