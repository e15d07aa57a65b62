# @package _global_
# Every pipeline schedule, each proved against one plain process.
defaults:
  - override /model: llama
  - override /parallelism: pp

verify: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.schedule: gpipe,1f1b,interleaved_1f1b,looped_bfs,zero_bubble,zero_bubble_v
