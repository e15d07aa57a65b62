"""An 8-job sweep of a 2-layer BERT, against a loop of torchrun and against optimum-benchmark.

Targets: it finishes 6 times sooner than the loop, and 2 times sooner than optimum-benchmark.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from measuring import EXPBENCH, HERE, PEERS, TORCHRUN, judge, run

ROUNDS = 3
WORLD_SIZES, BUCKETS_MB = (1, 2), (1, 5, 25, 100)
WARMUP, STEPS = 5, 25
MODEL = "model=hf_bert", "model.size=tiny"
# The same model, as a transformers config.
BERT = {
    "model_type": "bert",
    "vocab_size": 2048,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 512,
}
BATCH, SEQUENCE = 4, 32
SAVE_BERT = """
import json, sys, transformers as t
t.BertForMaskedLM(t.BertConfig(**json.loads(sys.argv[1]))).save_pretrained(sys.argv[2])
"""


def listed(values: tuple[int, ...]) -> str:
    return ",".join(map(str, values))


def expbench() -> float:
    sweep = f"world_size={listed(WORLD_SIZES)}", f"parallelism.bucket_cap_mb={listed(BUCKETS_MB)}"
    short = "repeats=1", "profiler=none", f"train.warmup={WARMUP}", f"train.steps={STEPS}"
    return run(EXPBENCH, "-m", "device=cpu", *MODEL, *sweep, *short).seconds


def torchrun_loop() -> float:
    script = HERE / "plain_ddp.py", json.dumps(BERT), BATCH, SEQUENCE, WARMUP, STEPS
    return sum(
        run(*TORCHRUN, f"--nproc-per-node={ranks}", *script, f"--tuned-bucket-mb={bucket}").seconds
        for ranks, bucket in itertools.product(WORLD_SIZES, BUCKETS_MB)
    )


def optimum_benchmark(folder: Path) -> float:
    """Time it with its fastest settings: fork, and poll the ranks every second instead of 30."""
    groups = [{"scenario": "training"}, {"launcher": "torchrun"}, {"backend": "pytorch"}]
    model = {
        "model": str(folder),
        "task": "fill-mask",
        "library": "transformers",
        "model_type": "bert",
    }
    arguments = {"per_device_train_batch_size": BATCH, "ddp_backend": "gloo", "use_cpu": True}
    config = {
        "defaults": ["benchmark", *groups, "_self_"],
        "name": "bert",
        "hydra": {"job": {"chdir": True}},
        "launcher": {"monitor_interval": 1, "start_method": "fork", "local_addr": "127.0.0.1"},
        "backend": {"device": "cpu", **model},
        "scenario": {
            "max_steps": WARMUP + STEPS,
            "warmup_steps": WARMUP,
            "dataset_shapes": {"sequence_length": SEQUENCE},
            "training_arguments": arguments,
        },
    }
    (folder / "bert.yaml").write_text(json.dumps(config))
    return run(
        *(PEERS / "optimum-benchmark", "-m", f"--config-dir={folder}", "--config-name=bert"),
        f"launcher.nproc_per_node={listed(WORLD_SIZES)}",
        f"+scenario.training_arguments.ddp_bucket_cap_mb={listed(BUCKETS_MB)}",
    ).seconds


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        run(PEERS / "python", "-c", SAVE_BERT, json.dumps(BERT), folder)
        rounds = []
        for _ in range(ROUNDS):
            optimum = optimum_benchmark(Path(folder))
            rounds.append((expbench(), torchrun_loop(), optimum))
            print(
                "expbench {:.1f} s, torchrun {:.1f} s, optimum-benchmark {:.1f} s".format(
                    *rounds[-1]
                )
            )
    return all(
        [
            judge("Sooner than a torchrun loop", [loop / ours for ours, loop, _ in rounds], 6),
            judge("Sooner than optimum-benchmark", [peer / ours for ours, _, peer in rounds], 2),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
