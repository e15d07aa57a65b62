"""The accelerator path. `pytest -m gpu` runs these on a machine that has one."""

import gzip
import json

import pytest
import torch
from conftest import custom, warnings_with

pytestmark = pytest.mark.gpu
GPU = "device=auto"


def test_a_job_runs_on_every_gpu_from_forked_ranks(bench, job_of):
    result = job_of(GPU, "profiler=trace", "repeats=2", "train.steps=20")
    assert result.config["device"] in ("cuda", "xpu")
    assert result.config["world_size"] == torch.accelerator.device_count()
    assert result.environment.backend in ("nccl", "xccl")
    assert result.environment.start_method == "fork"
    assert 0.5 * result.step_ms.median < result.device_ms.median <= result.step_ms.median
    memory = result.memory
    assert 16 * result.model.parameters < memory.peak_bytes <= memory.reserved_bytes
    assert 0 < memory.reserved_share < 1
    trace = json.loads(
        gzip.decompress((bench.directory / "traces/rank0.pt.trace.json.gz").read_bytes())
    )
    assert any(event.get("cat") == "kernel" for event in trace["traceEvents"])


def test_the_gpu_trains_as_the_cpu_does(bench):
    settings = [*custom("mlp"), "train.global_batch_size=16", "train.lr=0.01"]
    (cpu,) = bench(*settings)
    for result in bench(GPU, *settings, "parallelism=single,ddp,fsdp"):
        assert result.launches[0].losses == pytest.approx(cpu.launches[0].losses, abs=1e-4)


def test_every_precision_and_compiler_follows_the_fp32_loss_curve(bench):
    results = [
        *bench(GPU, "train.precision=fp32,bf16,fp16,pure_bf16", "parallelism=ddp,fsdp"),
        *bench(GPU, "compiler=inductor,cudagraphs", "train.warmup=4", "train.steps=1"),
    ]
    for result in results:
        assert result.status == "ok", result.error
        assert result.launches[0].losses == pytest.approx(results[0].launches[0].losses, rel=0.02)
        assert not warnings_with(result, "scaler")


def test_the_wall_clock_waits_for_the_device(job_of):
    """Left unsynchronised, these few large kernels would seem to beat the hardware's peak."""
    sizes = ["model.args.width=8192", "train.batch_size=8192", "world_size=1"]
    result = job_of(GPU, *custom("mlp"), *sizes)
    assert result.model.flops_per_step / (result.step_ms.median / 1000) < 200e12


def test_tf32_is_the_jobs_to_set(bench):
    sizes = ["model.args.width=1024", "world_size=1", "train.global_batch_size=16"]
    (cpu,) = bench(*custom("mlp"), *sizes)
    exact, rounded = bench(GPU, *custom("mlp"), *sizes, "train.tf32=false,true")
    assert exact.launches[0].losses[0] == pytest.approx(cpu.launches[0].losses[0], abs=1e-6)
    assert (exact.model.compute_dtype, rounded.model.compute_dtype) == ("fp32", "tf32")
    (meddler,) = bench(GPU, *custom("meddler", file="probes"), "world_size=1")
    assert warnings_with(meddler, "set train.tf32 instead")


def test_every_attention_kernel_runs_or_is_refused_with_a_mend(bench):
    kernels = "train.attention=math,flash,efficient,cudnn"
    for result in bench(GPU, "world_size=1", kernels, "train.precision=fp32,bf16"):
        assert result.status == "ok" or "train.attention=" in result.error.message


def test_inputs_in_containers_reach_the_device(job_of):
    assert None not in job_of(GPU, *custom("containers")).launches[0].losses


def test_cuda_graphs_have_a_peak_but_no_timeline(job_of):
    result = job_of(GPU, "world_size=1", "compiler=cudagraphs", "profiler=memory", "train.warmup=4")
    if result.config["device"] != "cuda":
        pytest.skip("needs CUDA")
    assert result.memory.peak_bytes > 16 * result.model.parameters
    assert result.memory.peak_by_category is None and warnings_with(result, "no memory timeline")


def test_running_out_of_device_memory_is_oom(bench):
    (result,) = bench(GPU, "train.batch_size=4096", "train.seq_len=16384")
    assert result.status == "oom"


@pytest.mark.parametrize(
    "parallelism",
    [
        "ddp",
        "zero1",
        "fsdp",
        "fsdp1",
        "simple_fsdp",
        "tp",
        "pp",
        "hsdp",
        "fsdp_tp",
        "fsdp_pp",
        "3d",
    ],
)
def test_every_parallelism_trains_as_one_plain_process_does(job_of, parallelism):
    ranks = {"hsdp": 4, "fsdp_tp": 4, "fsdp_pp": 4, "3d": 8, "tp": 2, "pp": 2}.get(parallelism, 1)
    if (gpus := torch.accelerator.device_count()) < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    size = f"world_size={max(ranks, min(gpus, 2))}"
    assert job_of(GPU, f"parallelism={parallelism}", size, "verify=true").verification.passed


def test_the_memory_profiler_leaves_a_snapshot_even_when_memory_runs_out(bench, job_of):
    result = job_of(GPU, "profiler=memory", "world_size=1")
    if result.config["device"] != "cuda":
        pytest.skip("snapshots are CUDA's")
    assert result.memory.peak_by_category["parameters"] == 4 * result.model.parameters
    assert result.diagnosis.ranks[0].device == "gpu"
    assert (bench.directory / "memory/rank0.pickle").exists()
    (full,) = bench(GPU, "profiler=memory", "world_size=1", "train.batch_size=200000")
    assert full.status == "oom" and (bench.directory / "memory/rank0.pickle").exists()


def test_nsys_ranges_and_collectives_run(job_of):
    if job_of(GPU, "task=collectives", "collectives.ops=all_reduce").config["device"] == "cuda":
        assert "nsys profile" in job_of(GPU, "profiler=nsys").warnings[0]
