# transformers' CLIP, with the symmetric contrastive loss over each microbatch.
name: hf_clip
builder: expbench.models.clip:build
has_tp_plan: false
has_cp_support: false
size: full
sizes:
  tiny:
    args:
      {layers: 2, text_width: 64, text_heads: 4, vision_width: 96, vision_heads: 4, image_size: 64,
       patch_size: 16, vocab_size: 2048, max_position_embeddings: 77}
    cpu: {batch_size: 16, seq_len: 16}
    accelerator: {batch_size: 32, seq_len: 77}
  full:  # ViT-B/32, 151,277,313 parameters
    args:
      {layers: 12, text_width: 512, text_heads: 8, vision_width: 768, vision_heads: 12, image_size: 224,
       patch_size: 32, vocab_size: 49408, max_position_embeddings: 77}
    cpu: {batch_size: 4, seq_len: 16}
    accelerator: {batch_size: 32, seq_len: 77}
