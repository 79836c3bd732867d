defaults:
  - base_arrow
  - _self_

# For your own data, write paths here: train_files: data/train.parquet
train_files:
  _target_: people.write_records
  output_directory: outputs/data
  row_count: 8192
  seed: 0
val_files:
  _target_: people.write_records
  output_directory: outputs/data
  row_count: 1000
  seed: 1

# There is no `seed` here, so the draws are secret.
sampling: poisson
batch_size: 128  # The expected size.
eval_batch_size: 500
dtypes:
  floats: float32
  diagnosis: int64
