# Single frames of a MOVi dataset: 9 of each clip in training, all 24 in evaluation.
batch_size: 32

train_transforms:
  t05_frames:
    _target_: ocldata.transforms.SampleSlices
    fields: [image]
    n_slices_per_input: 9
    seed: 457834752

eval_transforms:
  t05_frames:
    _target_: ocldata.transforms.SampleSlices
    fields: [image, mask]
    n_slices_per_input: -1
    seed: 457834753
