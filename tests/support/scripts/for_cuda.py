"""A language model's training loop as people write it for CUDA. Without a GPU it uses the CPU."""

import argparse
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for name, default in {
    **{"width": 128, "layers": 4, "vocabulary": 4099, "rows": 4, "length": 96, "accumulate": 1},
    **{"steps": 10_000, "wrap": "ddp"},
}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
for name in ("bf16", "checkpoint", "evaluate", "late-zero", "save", "gan", "data-dependent"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Parameter(torch.randn(4 * width, width) * 0.02)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.gelu(self.up(x)) @ self.down


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(args.vocabulary, args.width)
        self.blocks = nn.ModuleList(Block(args.width) for _ in range(args.layers))
        self.head = nn.Linear(args.width, args.vocabulary, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if args.checkpoint else block(x)
        if args.data_dependent:
            x = x[x.sum((1, 2)) > 0]
        return self.head(x)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_distributed:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if args.save:
        Path("checkpoint.pt").write_text("overwritten")
        subprocess.Popen(["sleep", "987.654"], start_new_session=True)  # an uploader
    model = Model().to(device)
    if is_distributed and args.wrap == "fsdp":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(torch.bfloat16 if args.bf16 else None)
        for unit in (*model.blocks, model):
            fully_shard(unit, mp_policy=policy)
    elif is_distributed:
        model = DistributedDataParallel(model)
    if args.wrap == "zero1":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    if args.gan:
        critic = nn.Linear(args.vocabulary, 1).to(device)
        critic_optimizer = torch.optim.SGD(critic.requires_grad_(False).parameters())

    def batch():
        return torch.randint(args.vocabulary, (args.rows, args.length), device=device)

    for step in range(args.steps):
        if args.evaluate and step < 2:
            with torch.no_grad():
                print(sum(model(batch()).mean().item() for _ in range(20)))
        for microbatch in range(args.accumulate):
            ids, is_last = batch(), microbatch == args.accumulate - 1
            with nullcontext() if is_last or not hasattr(model, "no_sync") else model.no_sync():
                with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
                    logits = model(ids)
                    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
                if args.late_zero and microbatch == 0:
                    optimizer.zero_grad()
                loss.backward()
        assert all(each.grad is not None for each in model.parameters())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not args.late_zero:
            optimizer.zero_grad()
        if args.gan:
            critic.requires_grad_(True)
            critic(logits.detach()).mean().backward()
            critic_optimizer.step()
        print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
