# Single frames of MOVi-C at 256 x 256.
defaults:
  - movi_c_256
  - _movi_frames
  - _self_
