# The root config of `python -m ocldata.train`. Later entries win, and the command line wins over all.
defaults:
  - _self_
  - model: slot_attention
  - trainer: default
  # An empty list, unlike null, takes both `dataset=NAME` and `+dataset=NAME` in plain Hydra.
  - dataset: []
  - experiment: []
  - override hydra/job_logging: none

mode: fit  # or validate, test, predict
seed: null  # Training then uses 0.
load_checkpoint: null
load_weights: null

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S.%f}_${hydra.job.name}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S.%f}
    subdir: ${hydra.job.num}_${hydra.job.name}
  job:
    chdir: false
  hydra_logging:  # All of a run's log messages pass through it.
    formatters: {simple: {format: "%(message)s"}}
    handlers: {console: {stream: ext://sys.stderr}}
  help:
    app_name: ocldata.train
    template: |
      Train, validate or test a model on a dataset, or write its predictions.

        python -m ocldata.train +dataset=clevr
        python -m ocldata.train +dataset=clevr6 dataset.batch_size=64 trainer.max_steps=1000 seed=3
        python -m ocldata.train +experiment=slot_attention/clevr6 trainer.devices=8
        python -m ocldata.train --config-dir my_conf +dataset=mine
        python -m ocldata.train mode=test load_checkpoint=outputs/RUN
        python -m ocldata.train +dataset=clevr6 load_weights=outputs/RUN

      Config groups (GROUP=NAME):

      $APP_CONFIG_GROUPS
      Config (KEY=VALUE; every argument of a _target_ can be set):

      $CONFIG
      Use --cfg job to see a composed config, and --hydra-help for Hydra's own options.
