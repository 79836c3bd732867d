# COCO-Stuff: 171 thing and stuff classes. It is tested on its validation split.
defaults:
  - base_webdataset
  - /preprocessing@_here_: coco_stuff
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/coco_stuff/train/shard-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/coco_stuff/val/shard-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/coco_stuff/val/shard-*.tar
num_workers: auto
collate: pad
