# DINOSAUR at the paper's settings for COCO. It reads the field `features`: see +experiment=dinosaur/coco.
_target_: ocldata.models.Dinosaur
feature_shape: ???
num_slots: 7
slot_size: 256
iterations: 3
decoder_width: 2048
decoder_depth: 3
mask_source: decoder
learning_rate: 4.0e-4
warmup_steps: 10000
half_life_steps: 100000
