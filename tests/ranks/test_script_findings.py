"""The overrides in a script's findings, and the findings about fp32 and recomputation."""

from dataclasses import asdict, replace
from functools import partial

import pytest

from expbench.diagnose.report import diagnosis_document
from expbench.diagnose.trace.diagnose import diagnose, read_traces
from expbench.diagnose.trace.runs import diagnose_job, job_context
from expbench.launch.task import task_of
from expbench.results.directory import RunDirectory
from expbench.results.facts import ScriptChange
from expbench.sweep.tasks import identity
from support.jobs import custom, findings_by_kind, warnings_with
from support.paths import SCRIPTS
from support.planted_traces import (
    allocating,
    converting,
    in_fp32,
    launching,
    pausing_in,
    products,
    reading_weights,
    reducing,
    updating,
    uploading,
)
from support.script_jobs import changeable, script
from support.simulated_gpu import Gpu

TRACED = "profiler=trace"
OFF = "parallelism.checkpointing=off"


def test_a_slow_loader_gets_workers_that_act(job_of):
    slow = changeable("loading_ms=80")
    finding = job_of(*slow, TRACED).diagnosis.findings[0]
    assert finding.kind == "data_loading" and finding.override.startswith("data.workers=")
    assert warnings_with(job_of(*slow), "try data.workers=")
    assert [each.state for each in job_of(*slow, finding.override).changes] == ["applied"]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_following_the_finding_ends_a_scripts_recomputation(job_of, tmp_path, is_reentrant):
    (file := tmp_path / "train.py").write_text(
        "import runpy, torch.utils.checkpoint as module\n"
        "call = module.checkpoint\n"
        f"module.checkpoint = lambda *args, **_: call(*args, use_reentrant={is_reentrant})\n"
        f"runpy.run_path({str(SCRIPTS / 'changeable.py')!r}, run_name='__main__')\n"
    )
    settings = f"script.path='{file}'", *changeable("recomputes", "block_ms=20")[1:], TRACED
    finding = findings_by_kind(job_of(*settings))["recomputation"]
    assert finding.override == OFF and "more memory" in finding.message
    followed = job_of(*settings, finding.override)
    assert [each.state for each in followed.changes] == ["applied"]
    assert "recomputation" not in findings_by_kind(followed)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_models_recomputation_is_found(job_of, resolved, tmp_path, compiler):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "from torch import nn\n"
        "class Block(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).relu()\n"
        "def build(batch_size):\n"
        "    return nn.Sequential(Block(512, 512), Block(512, 512)), torch.randn(batch_size, 512)\n"
    )
    settings = f"model.factory={tmp_path}/model.py:build", "world_size=1", "train.batch_size=1024"
    settings += f"compiler={compiler}", TRACED, "cluster.threads_per_rank=1"
    result = job_of(*settings, "parallelism.checkpointing=all")
    finding = findings_by_kind(result)["recomputation"]
    assert finding.override == OFF and ("FLOPs" in finding.message) == (compiler != "eager")
    assert resolved(*settings, OFF).parallelism.checkpointing == 0
    assert "recomputation" not in findings_by_kind(job_of(*settings))


def diagnosed_on(directory, result, has_fast_bf16):
    result = replace(result, environment=replace(result.environment, has_fast_bf16=has_fast_bf16))
    return diagnose_job(RunDirectory(directory), result, task_of(result.job))


def about_fp32(diagnosis):
    return [each for each in diagnosis.findings if each.kind == "fp32_matmul"]


def test_a_scripts_fp32_gets_bf16_only_where_that_is_fast(bench, job_of, resolved):
    settings = script(ranks=1, data="none", width=1024, batch_size=1024)
    result = job_of(*settings, TRACED, "cluster.threads_per_rank=1")
    fast, slow = (diagnosed_on(bench.directory, result, each) for each in (True, False))
    (finding,) = about_fp32(fast)
    assert finding.override == "train.precision=bf16" and "numerics" in finding.message
    assert resolved(*settings, finding.override).script.changes == ["train.precision"]
    assert not about_fp32(slow) and "train.precision" not in slow.summary.message
    matmuls = slow.summary.parts_ms["matmul"] / slow.summary.step_ms
    assert slow.summary.fp32_matmul_share == pytest.approx(matmuls, abs=0.2)
    assert "The matmuls are in fp32, and this CPU has no faster dtype" in slow.summary.message
    assert "Nothing was found to try" not in repr(diagnosis_document(replace(slow, findings=[])))

    in_bf16 = replace(result, model=replace(result.model, compute_dtype="bf16"))
    for each in (True, False):
        diagnosis = diagnosed_on(bench.directory, in_bf16, each)
        assert not about_fp32(diagnosis) and "fp32" not in diagnosis.summary.message


def test_a_models_fp32_is_pointed_out(bench, job_of):
    result = job_of(*custom("healthy", file="slow"), "world_size=1", "train.batch_size=8", TRACED)
    for has_fast_bf16, words in ((True, "train.precision=bf16"), (False, "no faster dtype")):
        assert words in diagnosed_on(bench.directory, result, has_fast_bf16).summary.message


def test_a_trace_shows_ddp_and_a_sharded_optimizer(bench, job_of):
    job_of(*script(optimizers="zero"), TRACED)
    activity = read_traces(bench.directory).steps[0][0].activity
    assert activity.uses_ddp and activity.shards_optimizer


def with_ddp(step):
    def wrapped(gpu, is_faulty):
        with gpu.range("DistributedDataParallel.forward"):
            gpu.header["distributedInfo"]["world_size"] = 2
        step(gpu, is_faulty)

    return wrapped


def updating_with(optimizer, operator):
    def step(gpu, is_faulty):
        products(gpu)
        with gpu.range(f"Optimizer.step#{optimizer}.step"):
            products(gpu, 10, name=operator, kernel="multi_tensor_apply_kernel")

    return step


collecting = pausing_in("Python GC", "python_function")
compiling = pausing_in("_compile.compile_inner (dynamo_timed)")


@pytest.fixture(scope="module")
def untouched(job_of):
    return job_of(*changeable())


@pytest.fixture
def advice(untouched, resolved, tmp_path):
    """The finding in a planted trace, as if it were the script's under these settings."""

    def find(step, settings="", graphs=0, generation=9):
        job, given = resolved(*changeable(), *settings.split()), settings.split()
        overrides = dict(each.split("=") for each in given)
        result = replace(
            untouched,
            config=asdict(job),
            overrides=overrides,
            launches=[],
            changes=[ScriptChange(*each, "applied") for each in overrides.items()],
            compile=replace(untouched.compile, graphs=graphs),
        )
        file = (
            Gpu(generation=generation).run(partial(step, is_faulty=True)).save(tmp_path / "a.json")
        )
        context = replace(job_context(result, task_of(job)), is_cpu_loopback=False)
        (finding,) = diagnose(file, context).findings
        if finding.override:
            followed = resolved(*changeable(), *given, *finding.override.split())
            assert identity(followed) != identity(job) and not resolved.warnings
        return finding

    return find


@pytest.mark.parametrize(
    ("step", "settings", "expected"),
    [
        (updating, "", "train.fused_optimizer=true"),
        (updating, "train.fused_optimizer=false", "train.fused_optimizer=true"),
        (collecting, "", "train.manual_gc=true"),
        (launching, "", "compiler=inductor compiler.mode=reduce-overhead"),
        (launching, "compiler=inductor", "compiler.mode=reduce-overhead"),
        (compiling, "compiler=inductor", "compiler.dynamic=true"),
        (in_fp32, "", "train.tf32=true"),
        (converting, "", "train.channels_last=true"),
        (uploading, "", "data.pin_memory=true"),
        (allocating, "", "+env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        (with_ddp(reducing), "", "parallelism.bucket_cap_mb=25"),
        (with_ddp(updating_with("AdamW", "aten::_fused_adamw_")), "", "parallelism=zero1"),
    ],
)
def test_a_scripts_override_is_new_and_composes(advice, step, settings, expected):
    finding = advice(step, settings)
    assert finding.override == expected and finding.message.endswith(f"try {expected}")


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (collecting, {"settings": "train.manual_gc=true"}, "in use already"),
        (launching, {"settings": "compiler=inductor compiler.mode=reduce-overhead"}, "a batch of"),
        (launching, {"graphs": 1}, 'torch.compile(mode="reduce-overhead")'),
        (launching, {"settings": "compiler=eager"}, 'torch.compile(mode="reduce-overhead")'),
        (compiling, {"graphs": 1}, "torch.compile(dynamic=True)"),
        (in_fp32, {"generation": 7}, "GradScaler"),
        (reading_weights, {}, "a batch of twice the size"),
        (reducing, {}, "DistributedDataParallel(bucket_cap_mb=25)"),
        (pausing_in("FSDP::pre_forward"), {}, "fully_shard()"),
        (updating_with("Adagrad", "aten::_foreach_mul_"), {}, "fused=True"),
    ],
)
def test_without_a_key_that_would_act_the_advice_is_plain(advice, step, options, words):
    finding = advice(step, **options)
    assert finding.override is None and words in finding.message
