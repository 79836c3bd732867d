# Single frames of MOVi-E at 256 x 256.
defaults:
  - movi_e_256
  - _movi_frames
  - _self_
