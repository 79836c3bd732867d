# ClevrTex with one material for the objects and the background.
defaults:
  - clevrtex
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_camo/test/shard-*.tar
