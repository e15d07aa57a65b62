# Tensor parallelism among neighbouring ranks, and FSDP2 across those groups.
name: fsdp_tp
data: fsdp
tp: 2
