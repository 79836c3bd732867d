# YouTube-VIS 2021 in VideoSAUR's shards, with one channel per instance, [T,H,W,K]. Squares of 224 x 224: four
# consecutive frames in training; in evaluation whole clips, one per batch, with masks whose first is the background.
defaults:
  - base_webdataset
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/videosaur/ytvis2021_resized/ytvis-train-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/videosaur/ytvis2021_resized/ytvis-validation-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/videosaur/ytvis2021_resized/ytvis-validation-*.tar
num_workers: auto
batch_size: 8
eval_batch_size: 1

train_transforms:
  t01_rename:
    _target_: ocldata.transforms.Rename
    mapping: {video: image}
  t05_frames:
    _target_: ocldata.transforms.SampleConsecutive
    fields: [image]
    n_consecutive: 4
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.RandomCrop
    size: 224
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

eval_transforms:
  t01_rename:
    _target_: ocldata.transforms.Rename
    mapping: {video: image, segmentations: mask}
  t05_masks:
    _target_: ocldata.transforms.MasksFromChannels
    add_background: true
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
    masks: [mask]
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
    masks: [mask]
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

dtypes:
  mask: float32
