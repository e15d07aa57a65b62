"""Ten jobs that really run out of memory, each run again with its first suggestion.

Every process has a limit on its data segment, as from `ulimit -d`. Exits 1 if the first suggestion
fits in fewer than nine. Names as arguments choose cases.
"""

import re
import resource
import sys
import tempfile

from measuring import HERE, judge

import expbench

LIMIT_MIB = 1000  # of which Python and torch take 300 to 500
ONCE = "repeats=1 train.warmup=1 train.steps=1 profiler=none device=cpu"
ONCE += " predict.fixes_s=300"  # for a busy machine
ALONE, PAIR = "parallelism=single", "world_size=2 train.batch_size=1 train.seq_len=16"
LARGE = "model.args.width=512 model.args.ffn_width=2048"
SCRIPT = f"script.path={HERE}/too_large/train.py"
CASES = {
    "activations": f"{ALONE} train.batch_size=128 train.seq_len=128",
    "one_long_sequence": f"{ALONE} train.batch_size=1 train.seq_len=2048 model.args.width=64 "
    "model.args.ffn_width=4096 model.args.layers=6",
    "logits": f"{ALONE} train.batch_size=1 train.seq_len=2048 model.args.width=64 "
    "model.args.vocab_size=32768",
    "attention_scores": f"{ALONE} train.batch_size=1 train.seq_len=2048 model.args.layers=5 "
    "train.attention=math",
    "optimizer_state": f"parallelism=ddp {PAIR} {LARGE} model.args.layers=11",
    "gathered_weights": f"parallelism=fsdp parallelism.wrap=root {PAIR} {LARGE} "
    "model.args.layers=11",
    "gpt2": f"{ALONE} model=hf_gpt2 model.size=tiny train.batch_size=24 train.seq_len=512",
    "batch_norm": f"{ALONE} model.factory={HERE}/too_large/convnet.py:build train.batch_size=24",
    "script_activations": f"{SCRIPT} +script.flags.width=64 +script.flags.batch-size=2048",
    "script_optimizer_state": f"{SCRIPT} world_size=2 +script.flags.width=576 "
    "+script.flags.batch-size=1",
}


def run(overrides: list[str]) -> expbench.Result:
    with tempfile.TemporaryDirectory() as folder:
        (result,) = expbench.run([*ONCE.split(), *overrides, f"hydra.run.dir={folder}"], quiet=True)
    return result


def with_edits(result: expbench.Result) -> list[str]:
    """The flags that a user would change, where the suggestion is an edit to the script."""
    flags = []
    for edit in result.fixes[0].edits:
        parts = int(re.findall(r"into (\d+) microbatches", edit)[0])
        size = int(result.job.script.flags["batch-size"]) // parts
        flags += [f"++script.flags.batch-size={size}", f"++script.flags.accumulation={parts}"]
    return flags


def first_fix_fits(name: str) -> bool:
    overrides = CASES[name].split()
    if (failed := run(overrides)).status != "oom":
        raise SystemExit(f"{name} should run out of memory, and is {failed.status}: {failed.error}")
    if not failed.fixes:
        print(f"{name}: no suggestion. {' '.join(failed.fix_notes)}", flush=True)
        return False
    fix, changes = failed.fixes[0], [*failed.fixes[0].overrides, *with_edits(failed)]
    fixed = run([*overrides, *changes])
    outcome = f"{fixed.status}; predicted {fix.peak_bytes / 2**20:.0f} MiB"
    outcome += f" of {fix.capacity_bytes / 2**20:.0f}"
    if peak := fixed.memory.peak_bytes:
        outcome += f", measured {peak / 2**20:.0f} ({fix.peak_bytes / peak - 1:+.1%})"
    else:
        outcome += f". {fixed.error or fixed.warnings}"
    print(f"{name}: {' '.join(changes)}: {outcome}", flush=True)
    return fixed.status == "ok" and peak is not None  # which takes one more step


def main() -> int:
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_MIB * 2**20, LIMIT_MIB * 2**20))
    fitted = [first_fix_fits(name) for name in sys.argv[1:] or CASES]
    return int(not judge("First suggestions that fit", [sum(fitted) / len(fitted)], low=0.9))


if __name__ == "__main__":
    sys.exit(main())
