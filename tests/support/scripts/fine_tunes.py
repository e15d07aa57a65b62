"""Fine-tunes the model of a folder, with transformers' Trainer, accelerate or Lightning."""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("library", choices=["trainer", "accelerate", "lightning"])
parser.add_argument("model")
for name, default in {"rows": 4, "length": 128, "accumulate": 1, "lora": 0, "ranks": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("bf16", "checkpoint", "random-weights"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()

if args.random_weights:
    from transformers import AutoConfig

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
else:
    model = AutoModelForCausalLM.from_pretrained(args.model)
model.config.use_cache = False
if args.checkpoint:
    model.gradient_checkpointing_enable()
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=args.lora, task_type="CAUSAL_LM"))
samples = [{"input_ids": x, "labels": x} for x in torch.randint(1000, (2048, args.length))]
on_cpu = not torch.cuda.is_available()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    options = TrainingArguments(
        per_device_train_batch_size=args.rows,
        gradient_accumulation_steps=args.accumulate,
        bf16=args.bf16,
        use_cpu=on_cpu,
        ddp_find_unused_parameters=False,
    )
    Trainer(model, options, train_dataset=samples).train()


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=args.accumulate, cpu=on_cpu)
    optimizer = torch.optim.AdamW(model.parameters())
    trained, optimizer, loader = accelerator.prepare(
        model.train(), optimizer, DataLoader(samples, args.rows, shuffle=True)
    )
    for batch in loader:
        with accelerator.accumulate(trained):
            accelerator.backward(trained(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss, prog_bar=True)
            return loss

        def validation_step(self, batch):
            self.log("validation_loss", self.model(**batch).loss, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        devices=args.ranks,
        precision="bf16-mixed" if args.bf16 else 32,
        accumulate_grad_batches=args.accumulate,
        max_epochs=1,
    )
    trainer.fit(Module(), DataLoader(samples, args.rows), DataLoader(samples, args.rows))


{"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}[
    args.library
]()
