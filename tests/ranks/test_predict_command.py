"""Predicting a user's command, against its measurement and figures in closed form."""

import json
import sys
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest

import expbench
from expbench.config.hydra.compose import Composer, own_hydra_state
from expbench.config.keys import updated
from expbench.config.validate import hardware_profile
from expbench.prediction.predictor import Predictor
from expbench.prediction.resolve import resolve_for
from expbench.results.prediction import Prediction
from support.paths import SCRIPTS
from support.script_jobs import script

GIB = 2**30
CPU = "hardware=h100", "hardware.device=cpu", "hardware.device_name=null"
H100 = "hardware=h100", "world_size=8"
LLAMA = {
    **{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "dtype": "bfloat16"},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 3},
    "vocab_size": 128256,
}
LLAMA_PARAMETERS = 2 * 128256 * 4096 + 3 * 218_112_000 + 4096  # of Llama 3 8B's layers


def for_cuda(words, ranks=8):
    return *script("for_cuda", ranks), f"script.args='{words}'"


@pytest.fixture(scope="module")
def predicted():
    """As expbench.predict, but the tests share their runs of a script."""
    predictor = Predictor()

    def predict(*overrides, **edits):
        with own_hydra_state():
            composer = Composer()
            job = composer.job(composer.master(overrides), overrides, 0).job
        profile = hardware_profile(job.hardware)
        job = resolve_for(job, profile)[0]
        job = updated(job, {"train": replace(job.train, **edits)})
        return predictor.predict(job, profile, Prediction(overrides={}, status="ok", hardware=""))

    return predict


@pytest.mark.parametrize(
    "words",
    [
        "--width 256 --layers 2 --accumulate 2 --late-zero --wrap zero1",
        "--wrap fsdp --checkpoint --steps 12",
    ],
)
def test_memory_and_work_are_those_that_are_measured(bench, predicted, words):
    (real,) = bench(*for_cuda(words, ranks=2))
    ours = predicted(*CPU, *for_cuda(words, ranks=2))
    assert ours.peak_bytes == pytest.approx(real.memory.peak_bytes, rel=0.01)
    assert min(ours.peak_by_category.values()) >= 0
    assert ours.flops_per_step == real.model.flops_per_step
    assert ours.tokens_per_s * ours.step_ms / 1000 == pytest.approx(real.throughput.tokens_per_step)


@pytest.mark.floor
@pytest.mark.latest
def test_torchrun_on_eight_nodes_in_a_python_with_only_torch(bare_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoint.pt").write_text("a week of training")
    launcher = bare_python, "-m", "torch.distributed.run", "--nnodes=8", "--nproc-per-node=gpu"
    shape = "--width=8192 --layers=4 --vocabulary=131072 --rows=2 --length=2048 --accumulate=3"
    words = f"{shape} --wrap=fsdp --bf16 --evaluate --save".split()
    costs = "predict.tokens=1e12", "predict.price_per_gpu_hour=2"
    command = map(str, [*launcher, SCRIPTS / "for_cuda.py", *words])
    (ours,) = expbench.predict(["hardware=h100", *costs, "script.writable=.", "--", *command])
    assert (ours.status, ours.world_size, ours.fits) == ("ok", 64, True), ours.error
    assert ours.description.endswith(
        "64 ranks: fsdp, bf16, 3 microbatches of 2 samples (4,096 tokens)"
    )
    tokens, in_matmuls = 64 * 3 * 4096, 4 * 11 * 8192**2 + 131072 * 8192
    assert ours.flops_per_step == tokens * (6 * in_matmuls + 12 * 4 * 8192 * 2048)
    parameters = in_matmuls + 131072 * 8192
    assert ours.peak_by_category["optimizer_state"] == pytest.approx(8 * parameters / 64, rel=1e-3)
    assert ours.days == pytest.approx(1e12 / tokens * ours.step_ms / 1000 / 86400)
    assert ours.cost == pytest.approx(ours.days * 24 * 64 * 2)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["a week of training"]
    assert any("script.writable has no effect" in each for each in ours.warnings)
    assert ["sleep", "987.654"] not in (x.info["cmdline"] for x in psutil.process_iter(["cmdline"]))


def test_one_step_with_a_teacher_and_much_of_cudas_api(predicted):
    ours = predicted("hardware=h100", *script("distils", ranks=1))
    assert ours.description.endswith("4 ranks: ddp, fp16, checkpointing, 1 microbatch of 8 samples")
    linear, attention = 2 * 8192 * 512**2, 4 * 8192 * 1024 * 512
    forward = 4 * linear + 3 * attention
    assert ours.flops_per_step == 4 * (4 * forward - linear)  # the first input has no gradient
    assert ours.peak_by_category["other"] > GIB  # its data
    assert ours.breakdown_ms["attention"] == 0  # no fused kernel ran


class TestChanges:
    shape = "--width 2048 --layers 3 --vocabulary 32003 --length 1024 --steps 2"

    def test_keys_give_what_the_scripts_own_flags_give(self, predicted):
        untouched = predicted(*H100, *for_cuda(f"{self.shape} --rows 8 --bf16"))
        keys = "parallelism.checkpointing=all", "parallelism=zero1"
        ours = predicted(*H100, *for_cuda(f"{self.shape} --rows 8 --bf16"), *keys)
        flags = "--rows 8 --bf16 --checkpoint --wrap zero1"
        own = predicted(*H100, *for_cuda(f"{self.shape} {flags}"))
        assert ours.peak_bytes == pytest.approx(own.peak_bytes, rel=0.001)
        assert ours.step_ms == pytest.approx(own.step_ms, rel=0.01)
        assert ours.peak_bytes < 0.85 * untouched.peak_bytes
        assert ours.flops_per_step == untouched.flops_per_step

    def test_sharding_does_not_help_a_model_that_is_moved_to_the_gpu_whole(self, predicted):
        shape = "--width 2048 --layers 32 --vocabulary 2 --rows 1 --length 8 --wrap fsdp"
        ours = predicted("hardware=h100", "hardware.memory_gib=6", *for_cuda(shape, ranks=64))
        assert ours.needed_bytes > 4 * 32 * 11 * 2048**2 + GIB > 2 * ours.peak_bytes
        assert ours.fits is False
        assert "5.50 GiB of weights to the GPU before" in ours.warnings[-1]

    def test_compiling_shortens_the_memory_bound_part(self, predicted):
        job = *H100, *for_cuda(f"{self.shape} --rows 8 --bf16")
        eager, compiled = predicted(*job), predicted(*job, "compiler=inductor")
        assert compiled.breakdown_ms["memory_bound"] < eager.breakdown_ms["memory_bound"]
        assert compiled.breakdown_ms["matmul"] == pytest.approx(eager.breakdown_ms["matmul"])
        assert predicted(*job).step_ms == eager.step_ms

    def test_smaller_microbatches_are_priced_as_the_script_would_run_them(self, predicted):
        ours = predicted(*H100, *for_cuda(f"{self.shape} --rows 8 --bf16"), microbatches=4)
        own = predicted(*H100, *for_cuda(f"{self.shape} --rows 2 --accumulate 4 --bf16"))
        assert ours.peak_bytes == pytest.approx(own.peak_bytes, rel=0.01)
        assert ours.step_ms == pytest.approx(own.step_ms, rel=0.02)
        assert ours.tokens_per_s == pytest.approx(own.tokens_per_s, rel=0.02)

    def test_a_chunked_loss_holds_a_share_of_the_logits(self, predicted):
        job = *H100, *for_cuda(f"{self.shape} --rows 8 --bf16")
        whole, chunked = predicted(*job), predicted(*job, loss_chunks=8)
        logits_in_fp32 = 8 * 1024 * 32003 * 4
        assert whole.peak_bytes - chunked.peak_bytes > logits_in_fp32
        assert chunked.step_ms > whole.step_ms

    @pytest.mark.parametrize(
        ("keys", "reason"),
        [
            (["train.precision=float8"], "takes changes to its own training loop"),
            (["compiler=inductor", "parallelism.checkpointing=all"], "hides its blocks"),
            (["parallelism=fsdp", "parallelism.bucket_cap_mb=1"], "replaces its Distributed"),
        ],
    )
    def test_a_key_that_cannot_act_is_refused(self, predicted, keys, reason):
        ours = predicted(*H100, *for_cuda(f"{self.shape} --rows 8 --bf16"), *keys)
        assert ours.status == "skipped"
        assert reason in ours.error


def test_tune_ranks_a_scripts_changes_for_absent_hardware(command):
    words = "--width 4096 --layers 3 --vocabulary 1024 --rows 2 --length 512 --bf16 --checkpoint"
    fixed = "parallelism.checkpointing=all", "train.fused_optimizer=false"  # so it is run only once
    limit = "tune.memory_gib=5"  # DDP holds 8.4 GiB of weights, gradients and state
    status, output, errors = command("tune", *H100, *for_cuda(words), *fixed, limit, "--json")
    assert status == 0, errors
    answer = json.loads(output)
    assert answer["predicted_for"] == "h100"
    assert answer["best"]["overrides"]["parallelism"] == "fsdp"
    assert answer["best"]["peak_bytes"] < 5 * GIB


@pytest.mark.parametrize(
    ("flag", "code", "reason"),
    [
        ("--data-dependent", "x = x[x.sum((1, 2)) > 0]", "depends on the values"),
        ("--gan", "critic_optimizer.step()", "take turns"),
    ],
)
def test_a_refusal_names_the_line(predicted, flag, code, reason):
    ours = predicted("hardware=h100", *for_cuda(f"--layers 1 {flag}", ranks=1))
    lines = (SCRIPTS / "for_cuda.py").read_text().splitlines()
    assert ours.status == "unmodelled"
    assert f"for_cuda.py:{[x.strip() for x in lines].index(code) + 1}: {code}" in ours.error
    assert reason in ours.error


@pytest.mark.needs("libraries", lambda: all(map(find_spec, ("accelerate", "lightning", "peft"))))
class TestLibraries:
    @pytest.fixture
    def fine_tunes(self, tmp_path):
        """The model's folder has no weights."""
        (tmp_path / "config.json").write_text(json.dumps(LLAMA))
        return lambda library: [str(SCRIPTS / "fine_tunes.py"), library, str(tmp_path)]

    def test_a_trainer_with_lora(self, fine_tunes):
        flags = "--lora=16", "--bf16", "--checkpoint", "--accumulate=2"
        (ours,) = expbench.predict([*H100, "--", sys.executable, *fine_tunes("trainer"), *flags])
        assert ours.description.endswith(
            "ddp, bf16, checkpointing, 2 microbatches of 4 samples (512 tokens)"
        ), ours.error
        adapters = 3 * 16 * (2 * 4096 + 4096 + 1024)  # on q and v, in fp32
        assert ours.peak_by_category["parameters"] == 2 * LLAMA_PARAMETERS + 4 * adapters
        assert ours.peak_by_category["optimizer_state"] == pytest.approx(8 * adapters, rel=1e-3)

    def test_accelerate_launch_with_fsdp(self, fine_tunes, tmp_path):
        fsdp = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        fsdp |= {"fsdp_activation_checkpointing": True, "fsdp_cpu_ram_efficient_loading": True}
        config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP"}
        config |= {"mixed_precision": "bf16", "num_processes": 4, "fsdp_config": fsdp}
        (file := tmp_path / "fsdp.json").write_text(json.dumps(config))
        launcher = sys.executable, "-m", "accelerate.commands.launch", f"--config_file={file}"
        (ours,) = expbench.predict(["hardware=h100", "--", *launcher, *fine_tunes("accelerate")])
        assert "4 ranks: fsdp, bf16, checkpointing" in ours.description, ours.error
        state = ours.peak_by_category["optimizer_state"]  # accelerate keeps its shards in fp32
        assert state == pytest.approx(8 * LLAMA_PARAMETERS / 4, rel=1e-3)

    def test_lightning(self, fine_tunes):
        command = sys.executable, *fine_tunes("lightning"), "--ranks=8", "--accumulate=2"
        (ours,) = expbench.predict([*H100, "--", *command])
        assert "8 ranks: ddp, bf16, 2 microbatches of 4 samples" in ours.description, ours.error
        assert ours.peak_by_category["parameters"] == 2 * LLAMA_PARAMETERS
