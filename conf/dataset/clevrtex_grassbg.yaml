# ClevrTex with a grass background.
defaults:
  - clevrtex
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex_grassbg/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_grassbg/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_grassbg/test/shard-*.tar
