# @package dataset
# As `square_masks`, where 255 marks pixels that belong to no channel.
defaults:
  - square_masks@_here_
  - _self_

eval_transforms:
  t30_one_hot:
    void: 255
