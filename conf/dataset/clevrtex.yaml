# ClevrTex: textured scenes of 3 to 10 objects, delivered as CLEVR is.
defaults:
  - base_webdataset
  - /preprocessing@_here_: clevrtex
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/clevrtex/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/clevrtex/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/clevrtex/test/shard-*.tar
num_workers: auto
