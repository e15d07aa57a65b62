"""An ordinary script. Its flags make either its activations or its optimizer state too large."""

import argparse
import os

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--accumulation", type=int, default=1)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


model: nn.Module = nn.Sequential(*(Block(args.width) for _ in range(12)))
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(100):
    for _ in range(args.accumulation):
        loss = model(torch.randn(args.batch_size, 16, args.width)).square().mean()
        (loss / args.accumulation).backward()
    optimizer.step()
    optimizer.zero_grad()
