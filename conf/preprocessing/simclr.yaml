# @package dataset
# SimCLR (Chen et al., 2020) for ImageNet: two views, from 0 to 1.
train_transforms:
  t10_views:
    _target_: ocldata.transforms.MultiView
    views:
      views:
        count: 2
        transforms:
          t10_crop:
            _target_: ocldata.transforms.RandomResizedCrop
            size: 224
            interpolation: bicubic
          t30_jitter:
            _target_: ocldata.transforms.ColorJitter
            brightness: 0.8
            contrast: 0.8
            saturation: 0.8
            hue: 0.2
            p: 0.8
          t40_grayscale:
            _target_: ocldata.transforms.RandomGrayscale
            p: 0.2
          t50_blur:
            _target_: ocldata.transforms.GaussianBlur
            kernel_size: 23
            sigma: [0.1, 2.0]
            p: 0.5
          t80_flip:
            _target_: ocldata.transforms.RandomHorizontalFlip
          t90_normalize: &normalize
            _target_: ocldata.transforms.Normalize
            mean: 0
            std: 1

eval_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 256
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
  t90_normalize: *normalize
