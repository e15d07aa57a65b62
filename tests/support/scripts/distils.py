"""Distils a copy of its model, with much of CUDA's API. It spawns four ranks, and needs GPUs."""

import copy
import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(512, 512, bias=False)

    def forward(self, x):
        assert x.is_cuda and x.device.type == "cuda"
        heads = self.linear(x).unflatten(-1, (8, 64)).transpose(1, 2)
        with sdpa_kernel(SDPBackend.MATH):
            attended = F.scaled_dot_product_attention(heads, heads, heads)
        return attended.transpose(1, 2).flatten(2) + torch.zeros(1, device=x.device)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(512, 512, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


def main(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    dist.init_process_group("nccl", rank=rank, world_size=4, device_id=torch.device("cuda", rank))
    dist.barrier(device_ids=[rank])
    print(torch.cuda.get_device_name(), torch.cuda.max_memory_allocated())
    model = Model().to(rank)
    model(torch.randn(2, 4, 512).cuda(non_blocking=True))
    teacher = copy.deepcopy(model).eval()
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler, generator = torch.amp.GradScaler("cuda"), torch.Generator(device="cuda")
    data, stream = torch.randn(512, 1024, 512, device=rank), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = data[torch.randint(512, (8,), generator=generator, device="cuda")]
    x.record_stream(stream)
    with torch.autocast("cuda"):
        with torch.no_grad():
            target = teacher(x)
        loss = F.mse_loss(model(x), target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(loss.item(), (target > 0).sum().item(), target.cpu().numpy().mean())


if __name__ == "__main__":
    mp.spawn(main, nprocs=4)
