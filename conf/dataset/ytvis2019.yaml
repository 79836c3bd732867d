# YouTube-VIS 2019. Of its 2,238 labeled videos, the last 400 are for validation and testing.
defaults:
  - base_webdataset
  - /preprocessing@_here_: video_masks
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/ytvis2019/test/shard-*.tar
num_workers: auto
