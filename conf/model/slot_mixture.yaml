# The demo's model: it finds plainly colored objects on a fixed background within seconds on a CPU.
_target_: ocldata.models.SlotMixture
num_slots: 11
iterations: 4
channels: 3
width: 32
learning_rate: 8.0e-3
warmup_steps: 20
half_life_steps: 200
