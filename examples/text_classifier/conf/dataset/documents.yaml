defaults:
  - base_arrow
  - _self_

# For your own data, write paths here: train_files: data/train-*.parquet
train_files:
  _target_: documents.write_documents
  output_directory: outputs/data
  row_count: 4096
  vocabulary_size: ${model.vocabulary_size}
  topics: ${model.topics}
  seed: 0
val_files:
  _target_: documents.write_documents
  output_directory: outputs/data
  row_count: 500
  vocabulary_size: ${model.vocabulary_size}
  topics: ${model.topics}
  seed: 1

batch_size: 64
dtypes:
  integers: int64  # Tokens are stored as int16 and labels as int8.
collate:
  _target_: ocldata.collate.Pad
  lengths: [input_ids]  # Adds input_ids_length.
