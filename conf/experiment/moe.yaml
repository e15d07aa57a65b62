# @package _global_
# Sharded experts against expert parallelism, with even and with uneven routing.
defaults:
  - override /model: moe

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.args.routing: balanced,skewed
      parallelism: fsdp,ep
