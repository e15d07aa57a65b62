# transformers' T5. Encoder and decoder each read train.seq_len tokens. The args go to T5Config.
name: hf_t5
builder: expbench.models.t5:build
has_tp_plan: false
has_cp_support: false
size: full
sizes:
  tiny:
    args: {vocab_size: 2048, d_model: 64, d_kv: 16, d_ff: 256, num_layers: 2, num_heads: 4, dropout_rate: 0.1}
    cpu: {batch_size: 4, seq_len: 32}
    accelerator: {batch_size: 8, seq_len: 1024}
  full:  # t5-small, 60,506,624 parameters
    args: {vocab_size: 32128, d_model: 512, d_kv: 64, d_ff: 2048, num_layers: 6, num_heads: 8, dropout_rate: 0.1}
    cpu: {batch_size: 2, seq_len: 64}
    accelerator: {batch_size: 8, seq_len: 1024}
