# Single frames of MOVi-B at 256 x 256.
defaults:
  - movi_b_256
  - _movi_frames
  - _self_
