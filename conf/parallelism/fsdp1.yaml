# The legacy FullyShardedDataParallel, which shards each unit as one flat buffer.
name: fsdp1
data: fsdp1
