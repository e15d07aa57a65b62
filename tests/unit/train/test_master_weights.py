"""train.master_weights, as one rank sees it."""

import pytest
import torch

from expbench.compat.weightless import fake_process_group
from expbench.config.errors import ConfigError
from expbench.train.engine.build import build_step, build_workload
from expbench.train.meters.memory import resident_bytes
from expbench.train.parallel.mesh import build_mesh
from support.jobs import custom
from support.planning import resolved_job

CPU = torch.device("cpu")
LLAMA = "model.args.layers=1", "model.args.width=32", "model.args.ffn_width=32"
LLAMA += "model.args.vocab_size=64", "train.seq_len=4"
PURE, MASTER = "train.precision=pure_bf16", "train.master_weights=true"


def trained(*overrides, steps=1):
    job = resolved_job(*LLAMA, *overrides)
    with fake_process_group(job.processes):
        step, _ = build_step(build_workload(job), job, build_mesh(job.dims, CPU))
        for _ in range(steps):
            step()
    return step


def test_updates_that_bf16_loses_are_kept():
    """A norm's weight is 1, where bf16's next values are 0.004 and 0.008 away."""
    moved = {}
    for name, keys in {"fp32": [], "pure": [PURE], "master": [PURE, MASTER]}.items():
        step = trained("parallelism=single", "train.lr=1e-3", *keys, steps=20)
        moved[name] = step.workload.module.norm.weight.detach().float() - 1
    assert moved["fp32"].abs().mean() > 0.015
    assert not moved["pure"].any()
    assert (moved["master"] - moved["fp32"]).abs().mean() < 0.003


def test_microbatches_add_up_in_fp32():
    step = trained("parallelism=single", PURE, MASTER, "train.microbatches=4", "train.lr=0")
    weight = step.workload.module.head.weight
    parts = [torch.autograd.grad(step.loss(batch) / 4, weight)[0] for batch in step.batches.peek()]
    assert weight.dtype == parts[0].dtype == torch.bfloat16
    assert torch.equal(weight.grad, sum(part.float() for part in parts))


@pytest.mark.parametrize(("strategy", "shards"), [("ddp", 1), ("zero1", 8)])
def test_a_parameter_takes_megatrons_bytes(strategy, shards):
    step = trained(f"parallelism={strategy}", "world_size=8", PURE, MASTER)
    count, held = sum(map(torch.numel, step.parameters)), resident_bytes(step, CPU)
    assert (held["parameters"], held["gradients"]) == (2 * count, 4 * count)
    assert held["optimizer_state"] == 12 * count / shards + 4 * len(step.parameters)  # and `step`


def test_under_fsdp_the_shards_are_the_master_copy():
    job = resolved_job(*LLAMA, "parallelism=fsdp", PURE, MASTER)
    assert (job.parallelism.param_dtype, job.parallelism.reduce_dtype) == ("bf16", "fp32")
    assert {each.dtype for each in build_workload(job).module.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.precision=bf16"], "in fp32 already: use train.precision=pure_bf16"),
        ([PURE, "parallelism=fsdp", "parallelism.param_dtype=fp16"], "gathers the weights in bf16"),
        ([PURE, "model=hf_gpt2", "model.lora.rank=4"], "adapters stay in fp32"),
        ([PURE, "parallelism=pp", "parallelism.schedule=zero_bubble"], "gradients in 16 bits"),
        ([PURE, "parallelism.comm_hook=powersgd"], "not combine with train.master_weights"),
        ([PURE, *custom("workload")], "this workload has its own"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(keys, message):
    with pytest.raises(ConfigError, match=message):
        build_workload(resolved_job(*keys, MASTER))
