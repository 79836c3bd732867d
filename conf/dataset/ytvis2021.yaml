# YouTube-VIS 2021. Of its 2,985 labeled videos, the last 300 are for validation and testing.
defaults:
  - base_webdataset
  - /preprocessing@_here_: video_masks
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/ytvis2021/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/ytvis2021/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/ytvis2021/val/shard-*.tar
num_workers: auto
