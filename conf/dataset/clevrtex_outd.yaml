# ClevrTex with unseen materials and shapes. It is a test set: use mode=test.
defaults:
  - clevrtex
  - _self_

train_shards: null
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex_outd/test/shard-*.tar
