# @package dataset
# DINO (Caron et al., 2021): two global views, which differ in blur and solarization, and six local ones.
train_transforms:
  t10_views:
    _target_: ocldata.transforms.MultiView
    views:
      global_1:
        count: 1
        transforms: &shared
          t10_crop: &crop
            _target_: ocldata.transforms.RandomResizedCrop
            size: 224
            scale: [0.4, 1.0]
            interpolation: bicubic
          t30_jitter:
            _target_: ocldata.transforms.ColorJitter
            brightness: 0.4
            contrast: 0.4
            saturation: 0.2
            hue: 0.1
            p: 0.8
          t40_grayscale:
            _target_: ocldata.transforms.RandomGrayscale
            p: 0.2
          t50_blur: &blur
            _target_: ocldata.transforms.GaussianBlur
            kernel_size: 13
            sigma: [0.1, 2.0]
            p: 1.0
          t80_flip:
            _target_: ocldata.transforms.RandomHorizontalFlip
          t90_normalize: &normalize
            _target_: ocldata.transforms.Normalize
            mean: [0.485, 0.456, 0.406]
            std: [0.229, 0.224, 0.225]
      global_2:
        count: 1
        transforms:
          <<: *shared
          t50_blur: {<<: *blur, p: 0.1}
          t60_solarize: {_target_: ocldata.transforms.RandomSolarize, threshold: 128, p: 0.2}
      local:
        count: 6
        transforms:
          <<: *shared
          t10_crop: {<<: *crop, size: 96, scale: [0.05, 0.4]}
          t50_blur: {<<: *blur, p: 0.5}

eval_transforms:
  t10_resize:
    _target_: ocldata.transforms.Resize
    size: 256
    interpolation: bicubic
  t20_crop:
    _target_: ocldata.transforms.CenterCrop
    size: 224
  t90_normalize: *normalize
