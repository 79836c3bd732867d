# MOVi-B at 256 x 256.
defaults:
  - movi_b
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/movi_b_256/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/movi_b_256/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/movi_b_256/val/shard-*.tar
