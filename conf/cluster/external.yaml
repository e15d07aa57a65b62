# @package _global_
# Your own torchrun, srun or mpirun starts expbench once for each rank.
cluster:
  name: external
repeats: 1
