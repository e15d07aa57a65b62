"""Putting the script together from its templates."""

import math
from collections.abc import Sequence
from typing import Any

from expbench.config.schema import Job
from expbench.config.strategies import TORCHS_BUCKET_MB
from expbench.export.factory import imports_expbench
from expbench.export.launch import Launch
from expbench.export.model import ModelCode, model_code
from expbench.export.source import literal, module_text, render
from expbench.models.batches import replica_seed
from expbench.train.engine.precision import ATTENTION_BACKENDS, AUTOCAST, storage_dtype
from expbench.train.parallel.dtypes import DTYPES, mixed_dtypes
from expbench.train.plan import plan_of


def script_text(job: Job, launch: Launch, docstring: Sequence[str]) -> tuple[str, list[str]]:
    """The script, and notes on what it needs."""
    model = model_code(job)
    notes = []
    if job.model.is_custom and (model.is_workload or imports_expbench(job)):
        notes = ["The script does not import expbench, but your model's file does, so it needs it."]
    if job.model.lora.rank:
        notes.append("The script needs peft.")
    body = render("train", **_values(job, model), launch=launch)
    variables = [f"os.environ[{literal(k)}] = {literal(v)}" for k, v in launch.variables.items()]
    return module_text(docstring, variables, body), notes


def _values(job: Job, model: ModelCode) -> dict[str, Any]:
    options, dims, train, plan = job.parallelism, job.dims, job.train, plan_of(job)
    kind = options.data if job.wraps_in_ddp or not options.uses_ddp else "none"
    axes = {"replicate": dims.replicate, "data": dims.data, "tp": dims.tp}
    gathered, reduced = mixed_dtypes(options)
    blocks = ["*blocks"] if model.blocks else []
    block_numbers = list(map(str, range(model.block_count)))
    workers = job.data.workers if model.batch.source == "dataset" and not job.data.synthetic else 0
    backend = ATTENTION_BACKENDS.get(train.attention)
    return {
        "job": job,
        "options": options,
        "train": train,
        "plan": plan,
        "model": model,
        "batch": model.batch,
        "tp": model.tp,
        "kind": kind,
        "axes": {
            name: size
            for name, size in axes.items()
            if size > 1 or (name == "data" and kind != "none")
        },
        "sharded": plan.sharded(blocks),
        "checkpointed": plan.checkpointed(blocks),
        "compiled": plan.compiled("model", blocks, model.parts),
        "compiled_count": len(plan.compiled("model", block_numbers, model.parts)),
        "stored": storage_dtype(job),
        "autocast": AUTOCAST.get(train.precision),
        "gathered": gathered and str(gathered),
        "reduced": reduced and str(reduced),
        "bucket_mb": options.bucket_cap_mb or TORCHS_BUCKET_MB,
        "compressed": DTYPES.get(options.comm_hook),
        "attention": backend and f"SDPBackend.{backend.name}",
        "workers": workers,
        "prefetched_steps": math.ceil(workers * job.data.prefetch / job.microbatches),
        "data_seed": replica_seed(job, 0),
    }
