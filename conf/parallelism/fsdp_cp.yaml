# Context parallelism among neighbouring ranks, and FSDP2 across all ranks.
name: fsdp_cp
data: fsdp
cp: 2
