# @package dataset
# As `clevr`, for masks that are stored as ids.
defaults:
  - clevr@_here_
  - _self_

eval_transforms:
  t30_one_hot:
    classes: 11
