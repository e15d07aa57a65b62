"""Exported scripts run on real ranks, and their losses are compared with the job's."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from ruff.__main__ import find_ruff_bin

import expbench
from expbench.config.keys import flatten, updated
from expbench.config.schema import Job
from expbench.export import settings
from expbench.export.command import export_job
from expbench.results.directory import RunDirectory
from support.cluster import AWKWARD
from support.exported import NET, assert_same_losses, change, losses_in
from support.jobs import custom, edit_result, quoted
from support.paths import FACTORIES, ROOT

BIN = Path(sys.executable).parent
LLAMA = ("model.args.layers=2", "model.args.vocab_size=64", "train.seq_len=8")
ONE_LAYER = ("model.args.layers=1", *LLAMA[1:])
TINY = ("model.size=tiny",)


def words(text):
    return tuple(text.split())


CASES = {
    "single": (*NET, *words("parallelism=single world_size=1 train.precision=bf16 stock=true")),
    "ddp": (
        *NET,
        *words("train.microbatches=2 parallelism.comm_hook=bf16 parallelism.checkpointing=2"),
        *words("train.clip_norm=0.01 train.optimizer=sgd train.lr=1 train.seed=3"),
    ),
    "powersgd": (
        *("model=toy", *TINY),  # torch's hook does not take NET's scalar parameter
        *words("parallelism.comm_hook=powersgd train.warmup=3 train.precision=fp16"),
    ),
    "zero1": (*NET, *words("parallelism=zero1 train.precision=pure_bf16 train.optimizer=adam")),
    "fsdp": (
        *LLAMA,
        *words("parallelism=fsdp parallelism.checkpointing=selective train.attention=math"),
        *words("parallelism.param_dtype=bf16 parallelism.reduce_dtype=fp32 train.clip_norm=0.1"),
    ),
    "hsdp": (*NET, *words("parallelism=hsdp world_size=4 parallelism.offload=true")),
    "fsdp1": (
        "model=tied",
        *TINY,
        *words("parallelism=fsdp1 train.clip_norm=0.1 train.precision=fp16"),
    ),
    "simple_fsdp": (*NET, "parallelism=simple_fsdp"),
    "compiled": (*NET, *words("parallelism=fsdp compiler=aot_eager compiler.scope=blocks")),
    "tp": (
        *LLAMA,
        *words("parallelism=tp parallelism.sequence_parallel=true parallelism.loss_parallel=true"),
        *words("model.args.tied_head=true train.clip_norm=0.1"),
    ),
    "fsdp_tp": (*ONE_LAYER, *words("parallelism=fsdp_tp world_size=4 train.microbatches=2")),
    "bert": ("model=hf_bert", *TINY, "parallelism=fsdp"),
    "clip": ("model=hf_clip", *TINY, "train.batch_size=2"),
    "moe": ("model=moe", *ONE_LAYER, "parallelism=fsdp"),
    "own_optimizer": (*custom("workload"), "parallelism=zero1", "+model.args.device=meta"),
    "own_styles": (*custom("plan_of_styles", file="splittable"), "parallelism=tp"),
    "own_step": (*custom("gan", file="own_steps"), "parallelism=single", "world_size=1"),
    "dataset": (*custom("sentences", file="loaded"), "data.workers=1", "train.microbatches=2"),
    "containers": (*custom("containers"),),
}


def assert_clean(script):
    for check in (["check"], ["format", "--diff"]):
        command = [
            find_ruff_bin(),
            *check,
            "--no-cache",
            "--config",
            ROOT / "pyproject.toml",
            script,
        ]
        linted = subprocess.run(command, capture_output=True, text=True)
        if linted.returncode:
            pytest.fail(linted.stdout, pytrace=False)
    assert not re.search(r"(import|from) expbench|class (Job|Workload)\b", script.read_text())


@pytest.fixture
def refused(command, tmp_path):
    def run(folder, name="train_fast.py"):
        before = {file: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}
        status, output, errors = command("export", folder, "--output", name)
        assert (status, output, errors.count("\n")) == (2, "", 1), errors
        assert before == {file: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}
        return errors

    return run


@pytest.mark.parametrize("case", CASES)
def test_the_losses_match_the_jobs(case, job_of, bench, export, forked):
    defaults = {"world_size": 2, "train.lr": 0.01}
    given = {override.partition("=")[0] for override in CASES[case]}
    result = job_of(*CASES[case], *(f"{k}={v}" for k, v in defaults.items() if k not in given))
    script, said = export(bench.directory)
    needs_expbench = "your model's file does" in said
    assert needs_expbench == (result.job.model.is_custom and NET[1] not in CASES[case])
    assert_same_losses(forked(script, result.job.processes, needs_expbench), result)
    assert_clean(script)


def test_the_printed_command_runs_without_expbench_and_text_stays_text(
    job_of, bench, export, tmp_path, monkeypatch
):
    (folder := tmp_path / AWKWARD).mkdir()
    file = shutil.copy(FACTORIES / "standalone.py", folder / "random.py")
    text, secret = '""" \\N $(touch pwned) é', "hunter2hunter2"
    monkeypatch.setenv("MY_PASSWORD", secret)
    result = job_of(
        *("model=custom", f"model.factory={quoted(f'{file}:net')}", "world_size=1"),
        *(f"+model.args.text={quoted(text)}", f"+model.args.password={secret}", "train.lr=0.01"),
        "+model.args.activation={_target_:torch.nn.LeakyReLU,negative_slope:0.3}",
    )
    script, said = export(bench.directory, "it's fast.py")
    assert secret not in script.read_text() + said and "export MY_PASSWORD" in said

    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "expbench.py").write_text("raise ImportError('not installed')")
    variables = {"PYTHONPATH": str(blocked), "PATH": f"{BIN}:{os.environ['PATH']}"}
    variables |= {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(
        shlex.split(said.splitlines()[1]),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert ran.returncode == 0, ran.stderr
    assert_same_losses(ran.stdout, result)
    assert ascii({"text": text, "password": secret}) in ran.stdout


def test_a_job_of_version_0_1_exports_and_may_be_exported_again(stored, export, forked):
    export(stored / "3")
    script, _ = export(stored / "3")
    result = expbench.load(stored / "3")[0]
    output = forked(script, result.job.processes)
    assert losses_in(output) == pytest.approx(result.launches[0].losses, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        (
            {"device": "cuda", "train.tf32": True, "train.cudnn_benchmark": True},
            ['"nccl", device_id=device', 'precision("high")', "cudnn.benchmark = True"],
        ),
        (
            {"parallelism.bucket_cap_mb": 3.0, "parallelism.static_graph": True},
            [
                "bucket_cap_mb=3.0",
                "static_graph=True",
                "gradient_as_bucket_view=True",
                "fused=True",
            ],
        ),
        (
            {"compiler.backend": "inductor", "compiler.mode": "reduce-overhead"},
            ['mode="reduce-overhead"', "cudagraph_mark_step_begin"],
        ),
        (
            {"env": {"NCCL_ALGO": "Tree", "LD_PRELOAD": "/a b.so"}},
            ['os.environ["NCCL_ALGO"] = "Tree"\n\nimport torch', "LD_PRELOAD='/a b.so' torchrun"],
        ),
    ],
)
def test_settings_that_leave_the_losses_alone_are_in_the_script(stored, export, changes, lines):
    script, _ = export(change(stored / "1", changes))
    assert [line for line in lines if line not in script.read_text()] == []
    assert_clean(script)


def group(name, /, **values):
    return {f"{name}.{key}": value for key, value in values.items()}


def a_factory(reference):
    factory = f"{FACTORIES}/{reference}"
    return group("model", name="custom", builder=Job().model.builder, factory=factory, args={})


LLAMA_SIZES = {"vocab_size": 8, "width": 8, "layers": 1, "heads": 2, "kv_heads": 2, "ffn_width": 8}
A_LLAMA = group("model", builder="expbench.models.llama:build", args=LLAMA_SIZES | {"tied_head": 0})
A_GPT2 = group("model", builder="expbench.models.hf_named:build", library="hf", name="a", args={})

# Changes to a stored DDP job, and other values for the keys that have an effect on such a job.
OTHER_VALUES = {
    "ddp": (
        {"model.args": {"width": 2, "widths": [2, 2]}},
        {"world_size": 4, "device": "cuda", "env": {"A": "b"}, "compiler.backend": "inductor"}
        | group("model", builder="expbench.models.synthetic:toy", args={"width": 3})
        | group("parallelism", data="zero1", bucket_cap_mb=3.0, bucket_views=False)
        | group("parallelism", static_graph=True, find_unused_parameters=True, comm_hook="fp16")
        | group("train", batch_size=4, microbatches=2, steps=9, warmup=1, precision="bf16", seed=1)
        | group("train", attention="math", optimizer="sgd", fused_optimizer=False, lr=0.5)
        | group("train", manual_gc=False, clip_norm=1.0, channels_last=True)
        | group("cluster", name="slurm", threads_per_rank=7, interface="eth9", python="/python")
        | group("cluster", keep_memory=False, polite_threads=False),
    ),
    "powersgd": ({"parallelism.comm_hook": "powersgd"}, {"parallelism.powersgd_rank": 2}),
    "fsdp": (
        A_LLAMA | {"parallelism.data": "fsdp", "train.seq_len": 4},
        group("parallelism", replicate=2, tp=2, checkpointing=1, wrap="root", offload=True)
        | group("parallelism", reshard_after_forward=False, param_dtype="bf16", reduce_dtype="bf16")
        | {"train.seq_len": 6},
    ),
    "tp": (
        A_LLAMA | {"parallelism.tp": 2, "train.seq_len": 4},
        group("parallelism", sequence_parallel=True, loss_parallel=True),
    ),
    "compiled": (
        {"compiler.backend": "inductor"},
        group("compiler", mode="max-autotune", scope="blocks", dynamic=True, fullgraph=True)
        | group("compiler", optimize_ddp=False, activation_memory_budget=0.5),
    ),
    "cuda": (
        {"device": "cuda", "train.cudnn_tf32": False},
        group("train", sync="window", tf32=True, cudnn_tf32=True, cudnn_benchmark=True),
    ),
    "dataset": (
        a_factory("loaded.py:sentences") | {"device": "cuda", "data.workers": 1},
        group("data", workers=2, prefetch=5, pin_memory=True, synthetic=True)
        | {"model.factory": f"{FACTORIES}/standalone.py:net"},
    ),
    "hf": (A_GPT2, group("model", name="b", size="tiny", pretrained=True, library=None)),
    "lora": (
        A_GPT2 | {"model.lora.rank": 2},
        group("model.lora", rank=4, targets=["c_fc"], alpha=3.0, dropout=0.1)
        | {"train.loss_chunks": 2},
    ),
    "16 bits": ({"train.precision": "pure_bf16"}, {"train.master_weights": True}),
    "ssh": ({"cluster.name": "ssh"}, {"cluster.export": ["A"]}),
    "slurm": (
        {"cluster.name": "slurm", "device": "cuda", "cluster.gpus_per_node": 2},
        group("cluster", ranks_per_node=1, gpus_per_node=1, setup=["true"], partition="a", qos="a")
        | group("cluster", account="a", constraint="a", job_name="a", time_min=1, mem_gb=1.0)
        | group("cluster", cpus_per_rank=1, gpu_type="a", exclusive=True)
        | group("cluster", sbatch_options=["--nice"], srun_options=["--label"]),
    ),
}


@pytest.mark.parametrize("kind", OTHER_VALUES)
def test_an_exported_key_changes_what_is_written(kind, stored, tmp_path, monkeypatch):
    """A key that export accepts and then forgets would give another job's script."""
    monkeypatch.chdir(tmp_path)
    if kind in ("hf", "lora"):
        import transformers

        config = transformers.GPT2Config(n_layer=3, n_embd=8, n_head=2, vocab_size=50257)
        for name in "ab":
            transformers.GPT2LMHeadModel(config).save_pretrained(name)
    directory = RunDirectory(stored / "1")
    unmeasured = replace(directory.read_result(), environment=None, launches=[])
    base, other_values = OTHER_VALUES[kind]
    base = {"train.seq_len": 4, "train.manual_gc": True, "parallelism.bucket_views": True} | base
    base |= group("cluster", keep_memory=True, polite_threads=True)

    def written(changes):
        directory.write_result(unmeasured)
        exported = export_job(change(directory.path, base | changes), Path("train.py"))
        files = sorted(Path().glob("train.*"))
        texts = [file.read_text() for file in files]
        for file in files:
            file.unlink()
        code = texts[0].split('"""\n', 1)[1]  # the docstring only describes the job
        return code, texts[1:], exported.commands, exported.notes

    usual = written({})
    assert written({"repeats": 7, "verify": True, "profiler.trace": True}) == usual
    assert [key for key, value in other_values.items() if written({key: value}) == usual] == []


def test_every_key_is_shown_to_be_exported_or_is_irrelevant_or_refused():
    keys = flatten(Job())
    shown = {key for _, other_values in OTHER_VALUES.values() for key in other_values}
    shown.add("train.global_batch_size")  # it follows from train.batch_size and the mesh
    shown.add("cluster.pin_cores")  # the script pins if the result says that the job did
    assert shown == settings.EXPORTED
    for key in keys:
        assert sum([key in shown, settings.is_irrelevant(key), key in settings.REFUSED]) == 1, key
    assert {*shown, *settings.IRRELEVANT, *settings.REFUSED} <= keys.keys()


def test_a_key_that_export_does_not_know_is_refused(stored, monkeypatch):
    monkeypatch.setattr(settings, "EXPORTED", settings.EXPORTED - {"train.tf32"})
    job = updated(RunDirectory(stored / "1").read_job(), {"train.tf32": True})
    with pytest.raises(expbench.ConfigError, match=r"train\.tf32=true: export does not know"):
        settings.exportable(job)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"parallelism.pp": 2}, "parallelism.pp=2: a pipeline"),
        ({"task": "collectives"}, "task=collectives"),
        ({"train.precision": "float8"}, "train.precision=float8"),
        ({"parallelism.tp": 2, "world_size": 4}, "parallelism=fsdp_tp"),
        ({"model.builder": "expbench.models.torchbench:build"}, "its builder needs expbench"),
    ],
)
def test_what_cannot_be_exported_is_refused(stored, refused, changes, reason):
    assert reason in refused(change(stored / "1", changes))


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        ("own_steps.py:gan", "Workload.step under parallelism=fsdp"),
        ("own_steps.py:captured_parameters", "from before sharding"),
        ("loaded.py:used_up", "IterableDataset"),
        ("gone.py:build", "FileNotFoundError"),
    ],
)
def test_so_is_a_workload_that_needs_expbench(stored, refused, factory, reason):
    assert reason in refused(change(stored / "3", a_factory(factory)))


def test_a_script_holds_only_what_its_job_uses(stored, export):
    ddp, fsdp = (export(stored / name, f"job{name}.py")[0].read_text() for name in "13")
    for word in ("checkpoint", "compile", "autocast", "accumulate", "clip", "scaler", "Llama"):
        assert word not in ddp + fsdp
    assert "fully_shard" not in ddp and "DistributedDataParallel" not in fsdp


def test_the_users_ruff_settings_change_nothing(stored, export, tmp_path, monkeypatch):
    usual = export(stored / "1")[0].read_text()
    Path("train_fast.py").unlink()
    Path("ruff.toml").write_text("line-length = 40\n[format]\nquote-style = 'single'")
    monkeypatch.setenv("RUFF_OUTPUT_FILE", "report.txt")
    assert export(stored / "1")[0].read_text() == usual
    assert {file.name for file in tmp_path.iterdir()} == {"ruff.toml", "sweep", "train_fast.py"}


def test_bad_folders_and_files_are_refused(stored, refused, export, tmp_path):
    fastest = Path(re.search(r"the fastest is (\S+)\)", refused(stored))[1])
    speeds = {x.name: x.throughput.samples_per_s or 0 for x in expbench.load(stored)}
    assert fastest == stored / max(speeds, key=speeds.get)
    assert "no result.json" in refused(tmp_path / "nothing")
    assert "status skipped" in refused(stored / "4")
    assert "existing folder" in refused(stored / "0", "missing/train.py")
    assert "hide the module torch" in refused(stored / "0", "torch.py")
    edited = export(stored / "0", Path("mine.py"))[0].read_text() + "print('mine')"
    Path("mine.py").write_text(edited)
    assert "exists: remove it" in refused(stored / "0", "mine.py")
    assert Path("mine.py").read_text() == edited
    edit_result(stored / "0", lambda content: content.update(status="oom"))
    assert "status oom" in refused(stored / "0")
