# @package _global_
# Two ways to fit a long sequence: splitting it across ranks, and recomputing activations.
defaults:
  - override /model: llama
  - override /parallelism: fsdp

train:
  batch_size: 1
  seq_len: 2048
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.cp: 1,auto
      parallelism.checkpointing: off,selective,all
