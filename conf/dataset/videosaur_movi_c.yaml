# MOVi-C in VideoSAUR's shards, with ids [T,H,W,1]: four consecutive frames in training, whole clips in evaluation.
defaults:
  - movi_c
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_c/movi_c-train-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_c/movi_c-validation-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_c/movi_c-validation-*.tar

train_transforms:
  t05_frames:
    _target_: ocldata.transforms.SampleConsecutive
    fields: [image]
    n_consecutive: 4
