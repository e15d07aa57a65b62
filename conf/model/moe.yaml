# llama with a mixture of experts in each block: a router sends each token to top_k of `experts`
# feed-forward networks of ffn_width, and every token also goes through the shared_experts.
# Random weights route unlike trained ones, so `routing` can be forced: learned, balanced or skewed.
name: moe
builder: expbench.models.moe:build
has_tp_plan: true
size: tiny
sizes:
  tiny:
    args: {vocab_size: 2048, width: 128, layers: 4, heads: 8, kv_heads: 4, head_width: 16, qk_norm: false, tied_head: false,
           experts: 8, top_k: 2, ffn_width: 192, shared_experts: 0, balancing_loss: 0.01, routing: learned}
    cpu: {batch_size: 4, seq_len: 64}
    accelerator: {batch_size: 8, seq_len: 512}
  8x7b:  # the shape of Mixtral 8x7B
    args: {vocab_size: 32000, width: 4096, layers: 32, heads: 32, kv_heads: 8, head_width: 128, qk_norm: false, tied_head: false,
           experts: 8, top_k: 2, ffn_width: 14336, shared_experts: 0, balancing_loss: 0.02, routing: learned}
    cpu: {batch_size: 1, seq_len: 64}
    accelerator: {batch_size: 1, seq_len: 2048}
  30b_a3b:  # the shape of Qwen3 30B-A3B
    args: {vocab_size: 151936, width: 2048, layers: 48, heads: 32, kv_heads: 4, head_width: 128, qk_norm: true, tied_head: false,
           experts: 128, top_k: 8, ffn_width: 768, shared_experts: 0, balancing_loss: 0.001, routing: learned}
    cpu: {batch_size: 1, seq_len: 64}
    accelerator: {batch_size: 1, seq_len: 2048}
