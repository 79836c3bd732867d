# COCO panoptic: things and stuff. It is tested on its validation split.
defaults:
  - base_webdataset
  - /preprocessing@_here_: coco_panoptic
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/coco_panoptic/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/coco_panoptic/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/coco_panoptic/val/shard-*.tar
num_workers: auto
collate: pad
