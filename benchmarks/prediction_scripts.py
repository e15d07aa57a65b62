"""Predicts scripts for two calibrated CPU ranks and measures them; then predicts 8B ones.

With --profile FILE, that profile is used and nothing is calibrated.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import BIN, EXPBENCH, HERE, judge, run

import expbench

SCRIPTS = HERE.parent / "tests" / "support" / "scripts"
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 8192}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
MEASURED = (
    "for_cuda.py --width 256 --rows 8 --length 128",
    "for_cuda.py --width 512 --layers 2 --accumulate 2 --late-zero",
    "for_cuda.py --width 256 --layers 6 --rows 8 --wrap fsdp --checkpoint",
    "for_cuda.py --width 384 --wrap zero1",
    "fine_tunes.py trainer {small} --random-weights --accumulate 2",
    "fine_tunes.py trainer {small} --random-weights --lora 8 --checkpoint --rows 8",
    "fine_tunes.py accelerate {small} --random-weights --length 256",
    "fine_tunes.py lightning {small} --random-weights --ranks 2",
)
LARGE = (
    "for_cuda.py --width 4096 --layers 40 --vocabulary 128256 --length 2048 --bf16 --wrap fsdp",
    "fine_tunes.py trainer {large} --lora 16 --bf16 --checkpoint --length 2048 --accumulate 4",
    "fine_tunes.py lightning {large} --lora 16 --bf16 --rows 1 --length 2048 --ranks 8",
)


def command(text: str, folder: Path) -> list[str]:
    name, *words = text.format(small=folder / "small", large=folder / "large").split()
    return ["--", str(BIN / "python"), str(SCRIPTS / name), *words]


def accuracy(folder: Path, profile: Path | None) -> bool:
    ranks = "world_size=2"
    if profile is None:
        profile = folder / "profile.yaml"
        run(EXPBENCH, "calibrate", ranks, "cluster.threads_per_rank=1", "--output", profile)
    times, peaks = [], []
    for number, text in enumerate(MEASURED):
        script, output = command(text, folder), folder / str(number)
        measuring = "profiler=none", "repeats=1", "train.warmup=3", "train.steps=10"
        run(EXPBENCH, ranks, *measuring, f"hydra.run.dir={output}", *script)
        (real,) = expbench.load(output)
        (ours,) = expbench.predict([ranks, f"hardware.file={profile}", *script])
        times.append(ours.step_ms / real.step_ms.mean)
        peaks.append(ours.peak_bytes / real.memory.peak_bytes)
        print(
            f"  {text}: {times[-1]:.2f} of {real.step_ms.mean:.0f} ms, "
            f"{peaks[-1]:.3f} of {real.memory.peak_bytes / 2**20:.0f} MiB",
            flush=True,
        )
    errors = [100 * fmean(abs(ratio - 1) for ratio in ratios) for ratios in (times, peaks)]
    return all(
        [
            judge("% error in time", errors[:1], high=10),
            judge("% error in memory", errors[1:], high=3),
        ]
    )


def speed(folder: Path) -> bool:
    runs = [
        run(EXPBENCH, "predict", "hardware=h100", "world_size=8", *command(text, folder))
        for text in LARGE
    ]
    return all(
        [
            judge("Seconds for the slowest 8B script", [max(x.seconds for x in runs)], high=20),
            judge("MiB of the largest process", [max(x.peak_mib for x in runs)], high=2000),
        ]
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", type=lambda name: Path(name).absolute())
    profile = parser.parse_args().profile
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model, config in {"small": SMALL, "large": LLAMA_8B | {"dtype": "bfloat16"}}.items():
            (folder / model).mkdir()
            (folder / model / "config.json").write_text(
                json.dumps(config | {"model_type": "llama"})
            )
        return all([accuracy(folder, profile), speed(folder)])


if __name__ == "__main__":
    sys.exit(not main())
