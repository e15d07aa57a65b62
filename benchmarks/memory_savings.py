"""What context parallelism, expert parallelism and checkpointing save.

Exits 1 if activations do not fall near 1/cp, or expert weights near 1/ep, or if selective
checkpointing is not between off and all in both memory and time.
"""

import sys
import tempfile
from statistics import fmean

from measuring import judge

import expbench

ONCE = "repeats=1 train.warmup=1 train.steps=1 profiler=memory"
NEAR = {"low": 0.9, "high": 1.2}


def sweep(overrides: str) -> list[expbench.Result]:
    with tempfile.TemporaryDirectory() as folder:
        return expbench.run([*overrides.split(), f"hydra.sweep.dir='{folder}'"], quiet=True)


def activation_bytes(result: expbench.Result) -> int:
    return max(result.memory.timeline.bytes["activations"])


def expert_bytes(result: expbench.Result) -> int:
    """What a rank holds once it is built, less the weights that are not experts'."""
    args = result.job.model.args
    experts = 3 * args["layers"] * args["experts"] * args["width"] * args["ffn_width"]
    return result.memory.timeline.bytes["parameters"][0] - 4 * (result.model.parameters - experts)


def falls(what: str, sizes: list[int]) -> bool:
    print(f"{what} on 1, 2 and 4 ranks:", ", ".join(f"{size / 2**20:.1f} MiB" for size in sizes))
    ratios = {ranks: size * ranks / sizes[0] for ranks, size in zip((2, 4), sizes[1:], strict=True)}
    verdicts = [judge(f"  over 1/{ranks}", [ratio], **NEAR) for ranks, ratio in ratios.items()]
    return all(verdicts)


def selective_is_between() -> bool:
    model = "model.args.width=512 model.args.ffn_width=1536 train.seq_len=512 train.batch_size=2"
    settings = (
        "parallelism=single cluster.threads_per_rank=1 repeats=7 train.warmup=1 train.steps=2"
    )
    results = sweep(
        f"{model} {settings} profiler=memory parallelism.checkpointing=off,selective,all"
    )
    for result in results:
        name, mib = result.overrides["parallelism.checkpointing"], activation_bytes(result) / 2**20
        print(f"checkpointing={name}: {mib:.0f} MiB of activations, {result.step_ms.mean:.0f} ms")
    off, selective, every = results

    def time_ratios(a: expbench.Result, b: expbench.Result) -> list[float]:
        rounds = zip(a.launches, b.launches, strict=True)
        return [fmean(x.step_ms) / fmean(y.step_ms) for x, y in rounds]

    verdicts = [
        activation_bytes(every) < activation_bytes(selective) < activation_bytes(off),
        judge("  time of selective over off", time_ratios(selective, off), low=1),
        judge("  time of all over selective", time_ratios(every, selective), low=1),
    ]
    return all(verdicts)


def main() -> int:
    cp = sweep(f"parallelism=cp world_size=1,2,4 train.seq_len=4096 train.batch_size=1 {ONCE}")
    ep = sweep(f"model=moe parallelism=ep world_size=1,2,4 {ONCE}")
    verdicts = [
        falls("Activations under cp", list(map(activation_bytes, cp))),
        falls("Expert weights under ep", list(map(expert_bytes, ep))),
        selective_is_between(),
    ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
