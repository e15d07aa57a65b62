# Expert parallelism among neighbouring ranks. FSDP2 shards each expert across those groups, and
# the other weights across all ranks.
name: fsdp_ep
data: fsdp
ep: 2
