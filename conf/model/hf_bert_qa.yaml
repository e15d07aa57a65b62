# BERT with a head that picks an answer's first and last token. The sizes are hf_bert's.
defaults: [hf_bert, _self_]
name: hf_bert_qa
builder: expbench.models.bert:build_qa
has_cp_support: false
