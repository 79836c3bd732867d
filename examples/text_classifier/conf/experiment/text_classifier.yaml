# @package _global_
# In this example's directory:
#   python -m ocldata.train --config-dir conf +experiment=text_classifier
defaults:
  - /dataset: documents
  - override /model: text_classifier
  - _self_

trainer:
  max_epochs: 3
