# torch.compile's default backend. On CPU it needs a C++ compiler.
name: inductor
backend: inductor
mode: default  # or reduce-overhead, max-autotune, max-autotune-no-cudagraphs
scope: model   # or blocks: compile each repeated block, which is quicker to compile
