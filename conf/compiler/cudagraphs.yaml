# Replays eager kernels from CUDA graphs, to remove launch overhead. Where CUDA graphs cannot be
# used (off CUDA, or under FSDP) the job runs as aot_eager, with a warning.
name: cudagraphs
backend: cudagraphs
