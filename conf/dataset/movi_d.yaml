# MOVi-D: as MOVi-E, with a fixed camera.
defaults:
  - movi_e
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_d/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/movi_d/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/movi_d/val/shard-*.tar
