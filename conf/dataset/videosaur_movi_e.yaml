# MOVi-E in VideoSAUR's shards.
defaults:
  - videosaur_movi_c
  - _self_

train_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_e/movi_e-train-*.tar
val_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_e/movi_e-validation-*.tar
test_shards: ${oc.env:DATASET_PREFIX}/videosaur/movi_e/movi_e-validation-*.tar

eval_transforms:
  t30_one_hot:
    classes: 24
