defaults:
  - model: line
  - override hydra/job_logging: colorlog
  - override hydra/hydra_logging: colorlog
  - _self_

data: data/points.json
size: 2

hydra:
  job:
    chdir: true
