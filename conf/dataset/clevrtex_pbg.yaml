# ClevrTex with plain backgrounds.
defaults:
  - clevrtex
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex_pbg/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_pbg/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_pbg/test/shard-*.tar
