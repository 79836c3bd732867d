# @package dataset
# As `square_masks`, where 255 is an ordinary id.
defaults:
  - square_masks@_here_
  - _self_

eval_transforms:
  t30_one_hot:
    void: -1
