"""The script that expbench replaces: BERT under DDP, timed by hand. Run it with torchrun."""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from transformers import BertConfig, BertForMaskedLM

# The same as conf/model/hf_bert.yaml's tiny size on CPU.
CONFIG = BertConfig(
    vocab_size=2048,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=512,
)
SHAPE = (4, 32)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("--bucket-cap-mb", "--warmup", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        BertForMaskedLM(CONFIG), bucket_cap_mb=args.bucket_cap_mb, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens, labels = torch.randint(CONFIG.vocab_size, (2, *SHAPE))

    times = []
    for _ in range(args.warmup + args.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"{statistics.median(times[args.warmup :]) * 1000:.2f} ms", flush=True)
    dist.barrier()
    os._exit(0)  # as expbench's ranks do, so that neither side pays for teardown


if __name__ == "__main__":
    main()
