# DDP with the optimizer's state sharded: each rank updates its share of the parameters, and
# broadcasts them.
name: zero1
data: zero1
