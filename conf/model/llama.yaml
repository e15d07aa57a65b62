# A Llama-style decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU.
# Change any of a size's args with, for example, model.args.layers=4.
name: llama
builder: expbench.models.llama:build
has_tp_plan: true
size: tiny
sizes:
  tiny:
    args: {vocab_size: 2048, width: 128, layers: 4, heads: 8, kv_heads: 4, ffn_width: 384, tied_head: false}
    cpu: {batch_size: 4, seq_len: 64}
    accelerator: {batch_size: 8, seq_len: 512}
  1b:  # the shape of Llama 3.2 1B
    args: {vocab_size: 128256, width: 2048, layers: 16, heads: 32, kv_heads: 8, ffn_width: 8192, tied_head: true}
    cpu: {batch_size: 1, seq_len: 64}
    accelerator: {batch_size: 2, seq_len: 2048}
  8b:  # the shape of Llama 3 8B
    args: {vocab_size: 128256, width: 4096, layers: 32, heads: 32, kv_heads: 8, ffn_width: 14336, tied_head: false}
    cpu: {batch_size: 1, seq_len: 64}
    accelerator: {batch_size: 1, seq_len: 2048}
  70b:  # the shape of Llama 3 70B
    args: {vocab_size: 128256, width: 8192, layers: 80, heads: 64, kv_heads: 8, ffn_width: 28672, tied_head: false}
    cpu: {batch_size: 1, seq_len: 64}
    accelerator: {batch_size: 1, seq_len: 2048}
