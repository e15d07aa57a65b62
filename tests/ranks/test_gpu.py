"""The accelerator path. `pytest -m gpu` runs these on a machine that has one."""

import json
import subprocess
import sys

import pytest
import torch

import expbench
from support.exported import assert_same_losses
from support.gpu import GPU, kernel_names
from support.jobs import custom, warnings_with
from support.paths import SCRIPTS
from support.script_jobs import counts, script, torchrun, work

pytestmark = pytest.mark.gpu


@pytest.mark.quiet
def test_a_job_runs_on_every_gpu_from_forked_ranks(bench, job_of):
    result = job_of(GPU, "profiler=trace", "repeats=2", "train.steps=20")
    assert result.config["device"] in ("cuda", "xpu")
    assert result.config["world_size"] == torch.accelerator.device_count()
    assert result.environment.backend in ("nccl", "xccl")
    assert result.environment.start_method == "fork"
    assert 0.5 * result.step_ms.median < result.device_ms.median <= 1.01 * result.step_ms.median
    memory = result.memory
    assert 16 * result.model.parameters < memory.peak_bytes <= memory.reserved_bytes
    assert 0 < memory.reserved_share < 1
    assert kernel_names(bench.directory)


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


@pytest.mark.quiet
def test_the_wall_clock_waits_for_the_device(job_of):
    """Left unsynchronised, these few large kernels would seem to beat the hardware's peak."""
    sizes = ["model.args.width=8192", "train.batch_size=8192", "world_size=1"]
    result = job_of(GPU, *custom("mlp"), *sizes)
    assert result.model.flops_per_step / (result.step_ms.median / 1000) < 200e12


@pytest.mark.quiet
def test_a_window_lets_the_host_run_ahead_of_the_device(bench):
    """The host sleeps for about as long as the device then works, so the two can overlap."""
    settings = [*custom("host_then_device", file="counted"), "world_size=1", "train.steps=100"]
    default, step = bench(GPU, *settings, "train.sync=null,step")
    assert default.config["train"]["sync"] == "window"
    assert 20 <= default.step_ms.mean < 0.8 * step.step_ms.mean


def test_mfu_follows_a_models_own_autocast(bench):
    for result in bench(GPU, *custom("autocasting", file="counted"), "compiler=eager,cudagraphs"):
        assert result.model.compute_dtype == "bf16"


def test_cudnns_tf32_has_a_key_and_its_default_a_warning(bench):
    settings = [*custom("depthwise"), "world_size=1", "train.cudnn_benchmark=true"]
    unset, off, on = bench(GPU, *settings, "train.cudnn_tf32=null,false,true")
    assert [each.model.compute_dtype for each in (unset, off, on)] == ["fp32", "fp32", "tf32"]
    assert warnings_with(unset, "train.cudnn_tf32") and not warnings_with(off, "train.cudnn_tf32")


def test_a_triton_kernel_is_named_as_uncounted(job_of):
    pytest.importorskip("triton")
    result = job_of(GPU, *custom("build", file="triton_kernel"), "world_size=1")
    assert warnings_with(result, "the Triton kernel double")
    (predicted,) = expbench.predict([*custom("build", file="triton_kernel"), "hardware=h100"])
    assert predicted.status == "unmodelled"


def test_a_global_batch_does_not_stay_on_the_gpu(job_of):
    result = job_of(GPU, *custom("batch_on_the_gpu", file="counted"), "world_size=1")
    assert 2**28 < result.memory.peak_bytes < 2 * 2**28


@pytest.mark.quiet
def test_two_set_ups_take_turns_on_one_gpu(command):
    sides = "model.args.width=4096", "model.args.width=8192"
    _, output, _ = command("ab", *sides, *custom("mlp"), "train.batch_size=1024", GPU, "--json")
    assert json.loads(output)["pairs"][0]["verdict"] == "slower"


def test_tf32_is_the_jobs_to_set(bench):
    sizes = ["model.args.width=1024", "world_size=1", "train.global_batch_size=16"]
    (cpu,) = bench(*custom("mlp"), *sizes)
    exact, rounded = bench(GPU, *custom("mlp"), *sizes, "train.tf32=false,true")
    assert exact.launches[0].losses[0] == pytest.approx(cpu.launches[0].losses[0], abs=1e-6)
    assert (exact.model.compute_dtype, rounded.model.compute_dtype) == ("fp32", "tf32")
    (meddler,) = bench(GPU, *custom("meddler", file="probes"), "world_size=1")
    assert warnings_with(meddler, "set train.tf32 instead")


@pytest.mark.parametrize(
    ("attention", "in_kernel_name", "takes_fp32"),
    [
        ("math", "softmax_warp_forward", True),
        ("flash", "flash_fwd", False),
        ("efficient", "fmha_cutlassF", True),
        ("cudnn", "cudnn", False),
    ],
)
def test_the_attention_kernel_that_was_asked_for_runs(bench, attention, in_kernel_name, takes_fp32):
    if not torch.version.cuda or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("these are the kernels of NVIDIA's Ampere and later")
    settings = ["world_size=1", "profiler=trace", "model.args.kv_heads=8", "model.args.width=512"]
    fp32, bf16 = bench(GPU, *settings, f"train.attention={attention}", "train.precision=fp32,bf16")
    assert (fp32.status, bf16.status) == ("ok" if takes_fp32 else "skipped", "ok"), bf16.error
    assert takes_fp32 or "train.precision=bf16" in fp32.error.message
    assert any(in_kernel_name in name for name in kernel_names(bench.directory / bf16.name))


def test_experts_run_as_grouped_products_in_bf16(bench, job_of):
    settings = "model=moe", "model.args.routing=skewed", "world_size=1", "train.precision=bf16"
    result = job_of(GPU, *settings, "verify=true", "profiler=trace")
    operators = {each.operator for each in result.diagnosis.ranks[0].top_operators}
    assert result.experts.imbalance == 4 and "expbench::grouped_mm" not in operators


def test_offload_and_selective_checkpointing_free_the_gpus_memory(job_of):
    settings = GPU, "parallelism=fsdp", "world_size=1", "train.clip_norm=0.1"
    plain = job_of(*settings)
    offloaded = job_of(*settings, "parallelism.offload=true", "verify=true")
    selective = job_of(*settings, "parallelism.checkpointing=selective", "verify=true")
    assert offloaded.memory.after_build_bytes < plain.memory.after_build_bytes / 2
    assert offloaded.launches[0].losses == pytest.approx(plain.launches[0].losses, rel=1e-4)
    assert selective.memory.peak_bytes < plain.memory.peak_bytes


@pytest.mark.parametrize(
    "setting", ["parallelism.float8_all_gather=true", "train.float8_recipe=rowwise"]
)
def test_float8_runs_in_float8_kernels(job_of, setting):
    if not torch.version.cuda or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("both recipes need Hopper or later")
    result = job_of(GPU, "parallelism=fsdp", "train.precision=float8", setting, "verify=true")
    assert result.model.compute_dtype == "float8" and not warnings_with(result, "emulated")


def test_async_tensor_parallelism_trains_as_one_plain_process_does(job_of):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    settings = "parallelism.sequence_parallel=true", "parallelism.async_tp=true", "world_size=2"
    result = job_of(GPU, "parallelism=tp", *settings, "compiler=inductor", "verify=true")
    assert result.verification.passed and not warnings_with(result, "async_tp has no effect")


@pytest.mark.quiet
def test_nvml_gives_a_power_that_a_gpu_can_draw(job_of):
    if not torch.version.cuda:
        pytest.skip("needs NVML")
    result = job_of(GPU, "world_size=1", "train.steps=null", "train.duration_s=2")
    assert 20 < 1000 * result.energy.joules_per_step / result.step_ms.mean < 1500
    assert 200 < result.energy.clock_mhz < 4000


def test_inputs_in_containers_reach_the_device(job_of):
    assert None not in job_of(GPU, *custom("containers")).launches[0].losses


def test_cuda_graphs_have_a_peak_but_no_timeline(job_of):
    result = job_of(GPU, "world_size=1", "compiler=cudagraphs", "profiler=memory", "train.warmup=4")
    if result.config["device"] != "cuda":
        pytest.skip("needs CUDA")
    assert result.memory.peak_bytes > 16 * result.model.parameters
    assert result.memory.peak_by_category is None and warnings_with(result, "no memory timeline")


@pytest.mark.quiet
def test_running_out_of_device_memory_is_oom(bench):
    (result,) = bench(GPU, "train.batch_size=4096", "train.seq_len=16384")
    assert result.status == "oom"
    memory = result.out_of_memory.memory
    assert memory.device != "cpu" and memory.oom_request_bytes and memory.by_category["parameters"]


@pytest.mark.quiet
def test_the_memory_profiler_leaves_a_snapshot_even_when_memory_runs_out(bench, job_of):
    result = job_of(GPU, "profiler=memory", "world_size=1")
    if result.config["device"] != "cuda":
        pytest.skip("snapshots are CUDA's")
    assert result.memory.peak_by_category["parameters"] == 4 * result.model.parameters
    rank = result.diagnosis.ranks[0]
    assert rank.device == "gpu" and rank.top_operators[0].operator
    assert any(module.backward_us for module in rank.top_modules)
    assert (bench.directory / "memory/rank0.pickle").exists()
    (full,) = bench(GPU, "profiler=memory", "world_size=1", "train.batch_size=200000")
    assert full.status == "oom" and (bench.directory / "memory/rank0.pickle").exists()


def test_nsys_ranges_and_collectives_run(job_of):
    if job_of(GPU, "task=collectives", "collectives.ops=all_reduce").config["device"] == "cuda":
        assert "nsys profile" in job_of(GPU, "profiler=nsys").warnings[0]


def test_a_dataset_and_a_step_of_ones_own_run_on_the_gpu(bench):
    loader = "data.workers=1", "data.pin_memory=true", "verify=true"
    (loaded,) = bench(GPU, *custom("plain_model", file="loaded"), *loader)
    assert loaded.status == "ok" and loaded.phases_ms.data > 0, loaded.error
    for result in bench(
        GPU, *custom("gan", file="own_steps"), "parallelism=ddp,fsdp", "verify=true"
    ):
        assert result.status == "ok", result.error


def test_a_script_is_timed_by_the_gpu_that_it_trains_on(bench):
    on_gpu, on_cpu = bench(
        GPU, *script(ranks=1, device=f"{torch.accelerator.current_accelerator()},cpu")
    )
    assert on_gpu.device_ms.mean > 0 and on_gpu.memory.reserved_bytes, on_gpu.error
    assert "use device=cpu" in on_cpu.error.message


def test_a_command_is_timed_by_the_gpu_that_its_launchers_rank_trains_on(job_of):
    launcher = torchrun(sys.executable)
    device = f"--device={torch.accelerator.current_accelerator()}"
    result = job_of(GPU, "profiler=trace", "--", *launcher, SCRIPTS / "plain.py", device)
    assert result.device_ms.mean > 0 and result.memory.reserved_bytes and result.diagnosis


@pytest.mark.quiet
def test_a_calibrated_gpu_predicts_a_shape_that_it_did_not_run(command, job_of):
    status, _, errors = command("calibrate", "world_size=1", "repeats=1", "--output", "ours.yaml")
    assert status == 0, errors
    job = ["model.size=8b", "model.args.layers=2", "train.precision=bf16", "world_size=1"]
    real = job_of(GPU, *job, "train.steps=10")
    (ours,) = expbench.predict([*job, "hardware.file=ours.yaml"])
    assert ours.step_ms == pytest.approx(real.step_ms.mean, rel=0.15)
    assert ours.peak_bytes == pytest.approx(real.memory.peak_bytes, rel=0.05)


def test_rowwise_float8_stays_finite_under_inductor(job_of):
    if not torch.version.cuda or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    settings = "train.precision=float8", "train.float8_recipe=rowwise", "model.args.layers=1"
    result = job_of(GPU, *settings, "world_size=1", "compiler=inductor", "verify=true")
    assert result.verification.passed and None not in result.launches[0].losses


@pytest.mark.parametrize(
    "settings",
    [
        "parallelism=ddp train.precision=fp16 train.microbatches=2",
        "parallelism=fsdp train.precision=bf16 parallelism.offload=true train.clip_norm=0.1",
        "parallelism=zero1 compiler=inductor compiler.scope=blocks",
    ],
)
def test_an_exported_script_has_its_jobs_losses(bench, job_of, command, settings):
    result = job_of(GPU, "model.args.layers=2", "train.attention=math", *settings.split())
    status, _, errors = command("export", bench.directory, "--output", "fast.py")
    assert status == 0, errors
    ranks, steps = result.config["world_size"], len(result.launches[0].losses)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", "fast.py", f"--steps={steps}"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_same_losses(done.stdout, result)


def test_the_largest_batch_keeps_to_a_memory_limit(job_of):
    result = job_of(GPU, "world_size=1", "train.batch_size=max", "tune.memory_gib=0.5")
    assert 0.4 * 2**30 < result.memory.peak_bytes <= 0.5 * 2**30


def test_a_scripts_replayed_graph_is_a_step_with_its_work_and_its_memory(bench):
    for result in bench(GPU, *work("replayed_graph 1", "replayed_graph 2")):
        assert result.status == "ok", result.error
        assert counts(result) == (4, 24)
        first, *_, last = result.launches[0].losses
        assert last < first


def test_counting_a_scripts_work_never_waits_for_the_gpu(job_of):
    result = job_of(GPU, *work("never_waits_for_the_gpu"))
    assert counts(result) == (8, 48) and result.launches[0].losses
    assert result.model.flops_per_step == 80 * 6 * 8 * 50 and result.throughput.mfu


def test_the_peak_is_that_of_a_datasets_longest_batch(job_of):
    result = job_of(GPU, *custom("rarely_long", file="objectives"), "world_size=1")
    assert result.memory.peak_bytes > 2 * 8 * 2048 * 500 * 4


def test_a_cpu_job_runs_after_an_import_has_initialized_cuda(job_of):
    job_of(GPU, "model=hf_gpt2", "model.size=tiny", "world_size=1")
    job_of(*custom("mlp"), "device=cpu", "world_size=1")
