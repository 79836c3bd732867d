# Single frames of MOVi-E.
defaults:
  - movi_e
  - _movi_frames
  - _self_
