"""Causal language models of transformers, with labels as a user's collator makes them."""

import torch
import transformers

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def with_labels(batch_size, model_type="gemma2", peft=False, **fields):
    """Prompts of different lengths are left out of the loss, and the last sample is padded."""
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **fields, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if peft:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    tokens = torch.randint(3, 96, (batch_size, 10))
    labels, mask = tokens.clone(), torch.ones_like(tokens)
    for row in range(batch_size):
        labels[row, : 5 + row % 3] = -100
    labels[-1, -2:], mask[-1, -2:] = -100, 0
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def without_labels(batch_size):
    model, inputs = with_labels(batch_size)
    return model, {"input_ids": inputs["input_ids"]}


def built_in_bf16(batch_size):
    return torch.nn.Linear(256, 256).bfloat16(), torch.randn(batch_size, 256).bfloat16()


def rounds_its_master_weights(batch_size):
    """The fault that master weights exist to prevent."""
    from expbench.train.parallel.master_weights import MasterWeights

    def step(self, step=MasterWeights.step):
        step(self)
        for state in self.state.values():
            state["master"].copy_(state["master"].bfloat16())

    MasterWeights.step = step
    return torch.nn.Linear(8, 8), torch.randn(batch_size, 8)
