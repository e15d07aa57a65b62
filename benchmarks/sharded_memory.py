"""Peak memory of a rank against world size, for a 68M-parameter llama.

Exits 1 if it does not fall under each parallelism that shards the model.
"""

import sys
import tempfile
from itertools import pairwise

import expbench

MODEL = "model.args.width=512 model.args.layers=16 model.args.ffn_width=2176 train.seq_len=16"
QUICK = "train.batch_size=4 repeats=1 profiler=none train.warmup=1 train.steps=1"
SHARDED = ("zero1", "fsdp", "fsdp1", "tp", "pp")


def main() -> int:
    sweep = f"parallelism=ddp,{','.join(SHARDED)}", "world_size=1,2,4"
    with tempfile.TemporaryDirectory() as folder:
        settings = [*MODEL.split(), *QUICK.split(), *sweep, f"hydra.sweep.dir='{folder}'"]
        results = [r for r in expbench.run(settings, quiet=True) if r.status != "skipped"]
    rises = False
    for name in ("ddp", *SHARDED):
        row = {
            result.config["world_size"]: result.memory
            for result in results
            if result.overrides["parallelism"] == name
        }
        cells = (f"{n}: {m.peak_bytes >> 20} MiB (RSS {m.rss_bytes >> 20})" for n, m in row.items())
        print(f"{name:6}", ", ".join(cells))
        peaks = [memory.peak_bytes for memory in row.values()]
        rises |= name in SHARDED and any(after >= before for before, after in pairwise(peaks))
    return int(rises)


if __name__ == "__main__":
    sys.exit(main())
