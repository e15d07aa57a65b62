# Parameters are DTensors, gathered where they are used, inside the compiled graph. Use it with
# compiler=inductor, which buckets and schedules the collectives.
name: simple_fsdp
data: simple_fsdp
