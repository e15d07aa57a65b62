# @package _global_
# Two traces of nothing but matrix products, one with an all-reduce before them.
defaults:
  - override /model: linear_stack
  - override /profiler: trace

train:
  mode: forward
  precision: bf16
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.allreduce_input: false,true
