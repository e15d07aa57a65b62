# A pipeline whose every stage is sharded with FSDP2.
name: fsdp_pp
data: fsdp
pp: 2
