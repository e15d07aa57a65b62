# Context parallelism: the ranks share one batch, and each holds a part of every sequence.
name: cp
data: ddp
cp: auto  # every rank
