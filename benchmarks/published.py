"""Published training runs as expbench jobs. EXPBENCH_MEASUREMENTS names the folder that has them.

docs/prediction.md lists their sources, and what is assumed where a source is silent.
"""

import csv
import json
import os
import re
import tempfile
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from expbench.config.errors import ConfigError
from expbench.config.hardware import Profile
from expbench.config.hydra.compose import Composer
from expbench.config.schema import Job
from expbench.config.validate import hardware_profile
from expbench.prediction.resolve import resolve_for
from expbench.sweep.tasks import check_job

FOLDER = Path(os.environ.get("EXPBENCH_MEASUREMENTS", "measurements"))
GPT = Path(__file__).with_name("gpt.py").absolute()
# The 96 GB H100 has HBM2e, and was held to 500 W.
VARIANTS = {
    "h100_96gb_500w": "h100 hardware.memory_gib=95 hardware.memory_gb_s=2400 "
    "hardware.power_limit_w=500"
}
CHECKPOINTING = {"none": "off", "selective": "selective_half", "full": "all"}
STRATEGIES = {"": "ddp", "none": "ddp", "zero1": "zero1", "full": "fsdp"}
MEGATRON = ("vtrain", "simumax")
CONFIGS = tempfile.TemporaryDirectory()  # of transformers models


@dataclass(eq=False)
class Run:
    row: dict[str, str]
    job: Job
    profile: Profile

    @property
    def source(self) -> str:
        return self.row["source"]

    @property
    def step_ms(self) -> float:
        """0 if it ran out of memory."""
        return float(self.row["step_ms"] or 0) / _drains(self.row)

    @property
    def is_mixture(self) -> bool:
        return bool(self.row["experts"])


def table(name: str) -> list[dict[str, str]]:
    if not (FOLDER / name).exists():
        print(f"Skipped: set EXPBENCH_MEASUREMENTS to the folder that holds {name}.")
        raise SystemExit(0)
    with (FOLDER / name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def rows() -> list[dict[str, str]]:
    """Of all three tables of runs."""
    finetuning = [
        row
        | {"dp": row["gpus"], "gpus_per_node": row["gpus"], "precision": "bf16"}
        | {"peak_memory_gib": row["allocated_gib"], "memory_kind": "allocated"}
        for row in table("finetuning.csv")
    ]
    return [*table("steps.csv"), *table("more_steps.csv"), *finetuning]


@cache
def profile(hardware: str) -> Profile:
    composer, overrides = Composer(), [f"hardware={hardware}"]
    return hardware_profile(composer.job(composer.master(overrides), overrides, None).job.hardware)


def runs(rows: list[dict[str, str]]) -> list[Run]:
    """Leaves out, and names, those with settings that expbench does not have."""
    composer, found = Composer(), []
    master = composer.master([])
    for number, stated in enumerate(rows):
        # No table has all columns.
        row = defaultdict(str, dict.fromkeys(("tp", "pp", "cp", "ep"), "1") | stated)
        words = " ".join(f"{key}={value}" for key, value in settings(row).items())
        try:
            job = composer.job(master, words.split(), number).job
            hardware = hardware_profile(job.hardware)
            job, _ = resolve_for(job, hardware)
            check_job(job)
        except ConfigError as error:
            print(f"Left out: {row['source']}'s {row['model']} on {row['gpu']}. {error}")
            continue
        found.append(Run(row, job, hardware))
    return found


def thinned(items: list, most: int) -> list:
    """At most that many runs or rows of each source, evenly spaced."""
    by_source = defaultdict(list)
    for item in items:
        by_source[getattr(item, "row", item)["source"]].append(item)
    return [
        own[number * len(own) // count]
        for own in by_source.values()
        for count in [min(most, len(own))]
        for number in range(count)
    ]


def settings(row: dict[str, str]) -> dict[str, object]:
    batch_size = int(row["global_batch"]) // int(row["dp"]) // _drains(row)
    is_split = int(row["tp"]) > 1
    # torchtitan's default was a microbatch for each stage.
    microbatches = batch_size // int(row["micro_batch"]) if row["micro_batch"] else row["pp"]
    is_compiled = row["compiled"] == "true" or row["precision"] == "fp8"
    chosen = {
        "hardware": VARIANTS.get(row["gpu"], row["gpu"]),
        "hardware.gpus_per_node": row["gpus_per_node"],
        "world_size": row["gpus"],
        "train.batch_size": batch_size,
        "train.microbatches": microbatches,
        "parallelism.data": STRATEGIES[row["sharding"]],
        **{f"parallelism.{axis}": row[axis] for axis in ("tp", "pp", "cp", "ep")},
        "parallelism.schedule": row["schedule"] or "1f1b",
        "parallelism.checkpointing": CHECKPOINTING[row["checkpointing"]],
        "parallelism.loss_parallel": is_split,
        "parallelism.sequence_parallel": is_split and row["family"] == "llama",
        "parallelism.async_tp": "async TP" in row["note"],
        "compiler": "inductor compiler.scope=blocks" if is_compiled else "eager",
    }
    if int(microbatches) < int(row["pp"]):  # 1F1B is then GPipe, and torch takes only that name
        chosen["parallelism.schedule"] = "gpipe"
    if row["inter_node_gbit_s"]:
        chosen["hardware.inter_node_gbit_s"] = row["inter_node_gbit_s"]
    if row["source"] in (*MEGATRON, "automodel"):  # they give each stage as many layers
        chosen["parallelism.split"] = "layers"
    if stages := re.search(r"(\d+) stages per rank", row["note"]):
        chosen["parallelism.stages_per_rank"] = stages[1]
    if row["framework"] == "transformers":  # the Trainer's defaults at that time
        chosen |= {"train.fused_optimizer": False, "train.clip_norm": 1}
        chosen["parallelism.data"] = "fsdp1" if row["sharding"] == "full" else "none"
    if row["lora_rank"]:
        chosen["model.lora.rank"] = row["lora_rank"]
        chosen["model.lora.targets"] = f"[{row['lora_targets'].replace(' ', ',')}]"
        chosen["model.lora.dropout"] = row["lora_dropout"] or 0.1 * ("dropout 0.1" in row["note"])
    return chosen | _model(row) | _precision(row)


def _drains(row: dict[str, str]) -> int:
    """A pipeline that drains several times in a step is predicted as that many steps."""
    every = re.search(r"drains after every (\d+)", row["note"])
    return int(row["global_batch"]) // int(row["dp"]) // int(every[1]) if every else 1


def _model(row: dict[str, str]) -> dict[str, object]:
    if row["framework"] == "transformers" or row["lora_rank"] or row["family"] == "deepseek":
        return {"model": "hf", "model.name": _config_folder(row), "train.seq_len": row["seq_len"]}
    shape = {"width": row["hidden"], "layers": row["layers"], "heads": row["heads"]}
    if row["family"] in ("llama", "gpt_oss"):
        shape |= {"vocab_size": row["vocab"], "kv_heads": row["kv_heads"]}
        shape |= {"ffn_width": row["ffn"], "tied_head": row["tied"]}
        model = {"train.seq_len": row["seq_len"]}
        if row["experts"]:  # transformers' GPT-OSS has no fused attention, which these runs had
            model["model"] = "moe"
            shape |= {"experts": row["experts"], "top_k": row["top_k"], "routing": "balanced"}
            shape |= {"ffn_width": row["expert_ffn"], "head_width": row["head_dim"]}
    else:
        padded = -(-int(row["vocab"]) // 64) * 64  # as both frameworks do
        shape |= {"vocab_size": padded, "seq_len": row["seq_len"]}
        shape |= {"is_fused": row["flash_attention"]}
        model = {"model.factory": f"{GPT}:build"}
    return model | {f"model.args.{name}": value for name, value in shape.items()}


def _config_folder(row: dict[str, str]) -> Path:
    names = {"num_hidden_layers": "layers", "hidden_size": "hidden", "vocab_size": "vocab"}
    names |= {"num_attention_heads": "heads", "num_key_value_heads": "kv_heads"}
    names |= {"intermediate_size": "ffn", "max_position_embeddings": "seq_len"}
    if row["family"] == "mixtral":
        names |= {"num_local_experts": "experts", "num_experts_per_tok": "top_k"}
    if row["family"] == "deepseek":
        names |= {"n_routed_experts": "experts", "num_experts_per_tok": "top_k"}
        names |= {"moe_intermediate_size": "expert_ffn", "first_k_dense_replace": "dense_layers"}
    config = {name: int(row[column]) for name, column in names.items()}
    if row["shared_ffn"]:
        config["n_shared_experts"] = int(row["shared_ffn"]) // int(row["expert_ffn"])
    model_type = {"gpt": "gpt_bigcode", "deepseek": "deepseek_v3"}.get(row["family"], row["family"])
    config |= {"model_type": model_type, "tie_word_embeddings": row["tied"] == "true"}
    text = json.dumps(config)
    folder = Path(CONFIGS.name) / f"{model_type}_{zlib.crc32(text.encode())}"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(text)
    return folder


def _precision(row: dict[str, str]) -> dict[str, object]:
    if row["source"] == "simumax":
        return {"train.precision": "pure_bf16", "train.master_weights": True}
    if row["source"] in ("fms", "automodel"):
        return {"train.precision": "pure_bf16"}
    if row["precision"] == "mxfp8":
        return {"train.precision": "mxfp8"}
    if row["sharding"] != "full":  # autocast is how our jobs come to have fp32 gradients
        return {"train.precision": "pure_fp16" if row["source"] == "vtrain" else "bf16"}
    is_rowwise = "rowwise" in row["note"]
    return {
        "train.precision": "float8" if row["precision"] == "fp8" else "bf16",
        "train.float8_recipe": "rowwise" if is_rowwise else "tensorwise",
        "parallelism.float8_all_gather": row["precision"] == "fp8" and not is_rowwise,
        "parallelism.param_dtype": "null" if "DEFAULT" in row["note"] else "bf16",
        "parallelism.reduce_dtype": "bf16" if row["source"] == "mpt" else "fp32",
    }
