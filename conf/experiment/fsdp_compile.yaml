# @package _global_
# FSDP, compiled block by block or whole, against SimpleFSDP.
defaults:
  - override /model: llama
  - override /compiler: inductor

parallelism:
  param_dtype: bf16
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism: fsdp,simple_fsdp
      compiler.scope: blocks,model
