# DAVIS 2017 at 480p, with the unsupervised annotations. It is tested on its validation split.
defaults:
  - base_webdataset
  - /preprocessing@_here_: video_masks
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/davis2017_unsupervised/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/davis2017_unsupervised/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/davis2017_unsupervised/val/shard-*.tar
num_workers: auto
