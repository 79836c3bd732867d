# @package _global_
# In this example's directory:
#   python -m ocldata.train --config-dir conf +experiment=private_training
defaults:
  - /dataset: people
  - override /model: private_classifier
  - _self_

trainer:
  max_epochs: 3
