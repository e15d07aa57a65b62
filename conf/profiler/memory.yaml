# A trace, and a step's memory over time by category. On CUDA, an allocator snapshot too.
name: memory
memory: true
