# MOVi-B: as MOVi-A, with more shapes, colors and camera positions.
defaults:
  - movi_c
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_b/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/movi_b/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/movi_b/val/shard-*.tar
