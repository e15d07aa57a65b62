"""Trains a small GPT on bytes of text: the source of Python's standard library.

It is an ordinary PyTorch script that knows nothing of expbench, and docs/tutorial.md follows it.
It runs on a CPU or a GPU, alone or under torchrun.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, RandomSampler

VOCABULARY, HEAD_WIDTH = 256, 64


class Text(Dataset):
    """Each sample is a run of bytes, with the bytes that follow them."""

    def __init__(self, length):
        files = sorted(Path(os.__file__).parent.glob("*.py"))
        text = bytearray(b"".join(file.read_bytes() for file in files))
        self.text, self.length = torch.frombuffer(text, dtype=torch.uint8), length

    def __len__(self):
        return len(self.text) - self.length

    def __getitem__(self, start):
        sample = self.text[start : start + self.length + 1].long()
        return sample[:-1], sample[1:]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width, layers, length):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)  # saves memory
        return self.head(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=1000)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model = trained = GPT(args.width, args.layers, args.length).to(device)
    rank = int(os.environ.get("RANK", 0))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        trained = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    text, shuffle = Text(args.length), torch.Generator().manual_seed(rank)
    sampler = RandomSampler(text, True, args.steps * args.batch_size, shuffle)
    for step, (tokens, targets) in enumerate(DataLoader(text, args.batch_size, sampler=sampler), 1):
        with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
            logits = trained(tokens.to(device))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        if rank == 0 and step % args.save_every == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")


if __name__ == "__main__":
    main()
