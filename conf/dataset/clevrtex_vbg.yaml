# ClevrTex with single-color objects on varied backgrounds.
defaults:
  - clevrtex
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex_vbg/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_vbg/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_vbg/test/shard-*.tar
