# @package dataset
# The short side at 224, the middle square, ImageNet's scaling. Training takes four frames from a random start.
# Evaluation takes whole videos, one in each batch, with one-hot masks, background first; void is in no channel.
train_transforms:
  t01_length:
    _target_: ocldata.transforms.Filter
    predicate: "${lambda_fn:'lambda count: count > (${..t02_decode.n_consecutive_frames} - 1) * ${..t02_decode.stride}'}"
    fields: [frame_count]
  t02_decode:
    _target_: ocldata.transforms.DecodeRandomWindow
    fields: [video]
    n_consecutive_frames: 4
    stride: 1
  t05_rename:
    _target_: ocldata.transforms.Rename
    mapping: {video: image}
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
  t50_flip:
    _target_: ocldata.transforms.RandomHorizontalFlip
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

eval_transforms:
  t02_decode:
    _target_: ocldata.transforms.VideoDecoder
    fields: [video]
    aligned_fields: [mask]
  t05_rename:
    _target_: ocldata.transforms.Rename
    mapping: {video: image}
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 224
    interpolation: bicubic
    masks: [mask]
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
    masks: [mask]
  t30_one_hot:
    _target_: ocldata.transforms.OneHotMasks
    field: mask
    classes: auto
    void: 255
  t90_normalize:
    _target_: ocldata.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]

batch_size: 8
eval_batch_size: 1
dtypes:
  mask: float32
