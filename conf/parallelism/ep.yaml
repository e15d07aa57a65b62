# Expert parallelism: each rank has its own batch and its share of the experts, and tokens travel
# to their experts and back by all-to-all. The other weights are replicated.
name: ep
data: ddp
ep: auto  # every rank
