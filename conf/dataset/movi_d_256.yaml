# MOVi-D at 256 x 256.
defaults:
  - movi_d
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_d_256/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/movi_d_256/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/movi_d_256/val/shard-*.tar
