# transformers' BERT with its masked-language-model head. The args go to BertConfig.
name: hf_bert
builder: expbench.models.bert:build
has_tp_plan: true
size: full
sizes:
  tiny:
    args:
      vocab_size: 2048
      hidden_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      intermediate_size: 512
      max_position_embeddings: 512
      hidden_dropout_prob: 0.1
      attention_probs_dropout_prob: 0.1
    cpu: {batch_size: 4, seq_len: 32}
    accelerator: {batch_size: 4, seq_len: 512}
  full:  # BERT-base, 109,514,298 parameters
    args:
      vocab_size: 30522
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      intermediate_size: 3072
      max_position_embeddings: 512
      hidden_dropout_prob: 0.1
      attention_probs_dropout_prob: 0.1
    cpu: {batch_size: 2, seq_len: 64}
    accelerator: {batch_size: 4, seq_len: 512}
