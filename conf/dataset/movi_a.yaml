# MOVi-A: as MOVi-C, with CLEVR's shapes on a gray floor.
defaults:
  - movi_c
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_a/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/movi_a/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/movi_a/val/shard-*.tar
