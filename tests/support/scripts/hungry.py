"""Trains a small language model until a planted fault exhausts a real limit on its memory.

Usage: hungry.py FAULT STEP [caught] [cuda]. A line that tests look for ends with its name.
"""

import re
import resource
import sys
from pathlib import Path

import torch
from torch import nn

MIB = 1 << 20
WIDTH, VOCABULARY, LAYERS, BATCH, LENGTH = 64, 2048, 4, 8, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 16 * WIDTH)  # up
        self.down = nn.Linear(16 * WIDTH, WIDTH)

    def forward(self, x):
        scores = x @ x.transpose(1, 2)
        x = x + scores.softmax(-1) @ x / WIDTH  # softmax
        hidden = self.up(x)  # hidden
        hidden = nn.functional.gelu(hidden)  # gelu
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, copies=1):
        logits = self.head(self.blocks(self.embedding(tokens)))  # logits
        return logits.repeat(1, 1, copies)  # request


def limit_memory(further_mib):
    if "cuda" in sys.argv:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(further_mib * MIB / total)
        return
    used = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + further_mib * MIB,) * 2)


def train(fault, failing_step):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if "cuda" in sys.argv:
        torch.set_default_device("cuda")
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    kept = []
    limit_memory(400)
    for step in range(1000):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))
        if fault == "leak":
            kept.append(torch.ones(40 * MIB, dtype=torch.uint8))  # leak
        while fault == "exhaust" and step == failing_step:
            kept.append(torch.empty(1024, dtype=torch.uint8))  # exhaust
        logits = model(tokens, 128 if fault == "request" and step == failing_step else 1)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        del logits, loss


if __name__ == "__main__":
    try:
        train(sys.argv[1], int(sys.argv[2]))
    except RuntimeError as error:
        if "caught" not in sys.argv:
            raise
        print(error)
        sys.exit(1)
