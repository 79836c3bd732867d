# @package dataset
# As `square_masks`, for black and white masks: every id but 0 is the object.
defaults:
  - square_masks@_here_
  - _self_

eval_transforms:
  t30_one_hot:
    binary: true
