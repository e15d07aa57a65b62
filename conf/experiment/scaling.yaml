# @package _global_
# Weak scaling (the batch of a rank is fixed) and strong (the global batch is).
defaults:
  - override /model: llama

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.global_batch_size: null,32
      world_size: 1,2,4
