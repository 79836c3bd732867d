# Files that are read in place: +dataset=directory dataset.root=PATH
# The preprocessing follows what the directory holds: images, masks, videos or arrays.
defaults:
  - base_directory
  - /preprocessing@_here_: ${ocldata.directory_preprocessing:}
  - _self_

num_workers: auto
fields: ${ocldata.directory_extras:}  # `label`, `array` and the columns of metadata files
