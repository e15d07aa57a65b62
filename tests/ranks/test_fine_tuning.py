"""LoRA, a chunked loss and master weights on real ranks: verified, predicted and exported."""

import json

import pytest

import expbench
from expbench.compare.work import workload_of
from support.exported import assert_same_losses
from support.jobs import custom, hf

CPU = "hardware=h100", "hardware.device=cpu", "hardware.device_name=null"
LLAMA = (
    "model.args.layers=1 model.args.width=32 model.args.ffn_width=48 model.args.vocab_size=67 "
    "train.seq_len=8"
)
MASTER = "train.precision=pure_bf16 train.master_weights=true"
SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def run_verified(job_of, *overrides):
    result = job_of(*overrides, "train.lr=0.01", "verify=true")
    assert result.verification.passed and result.verification.steps == 6
    return result


def assert_predicted(result, overrides, tmp_path):
    settings = *CPU, f"world_size={result.job.world_size}", f"hydra.run.dir={tmp_path}/predicted"
    (predicted,) = expbench.predict([*overrides, *settings])
    assert predicted.flops_per_step == result.model.flops_per_step
    assert predicted.peak_bytes == pytest.approx(result.memory.peak_bytes, rel=0.05)


def test_lora_with_a_chunked_loss_under_fsdp(job_of, bench, export, forked, tmp_path):
    overrides = [
        *hf(tmp_path, **SMALL_LLAMA, tie_word_embeddings=True),
        *("model.lora.rank=4", "model.lora.targets=o_proj", "train.loss_chunks=3"),
        *("parallelism=fsdp", "parallelism.checkpointing=all"),
        *("train.precision=pure_bf16", "train.seq_len=16"),
    ]
    result = run_verified(job_of, *overrides)
    assert_predicted(result, overrides, tmp_path)
    script, said = export(bench.directory)
    assert "needs peft" in said
    assert_same_losses(forked(script, 2), result)


@pytest.mark.floor
@pytest.mark.latest
def test_master_weights_under_zero1(job_of, bench, export, forked, tmp_path):
    """Three ranks divide some parameters evenly, and others not."""
    overrides = f"{LLAMA} {MASTER} parallelism=zero1 train.microbatches=2 train.clip_norm=0.1"
    overrides = [*overrides.split(), "train.loss_chunks=2"]
    result = run_verified(job_of, *overrides, "world_size=3")
    assert_predicted(result, overrides, tmp_path)
    assert_same_losses(forked(export(bench.directory)[0], 3), result)


def test_fp16_master_weights_scale_the_loss(job_of, bench, export, forked):
    overrides = f"{LLAMA} train.precision=pure_fp16 train.master_weights=true parallelism=single"
    result = run_verified(job_of, *overrides.split())
    script, _ = export(bench.directory)
    assert "GradScaler" in script.read_text() and "eps=FP16" not in script.read_text()
    assert_same_losses(forked(script, 1), result)


def test_verification_sees_updates_that_are_lost(bench):
    model = custom("rounds_its_master_weights", file="fine_tuned")
    (result,) = bench(*model, *MASTER.split(), "parallelism=single", "verify=true")
    miss = result.verification.first_miss
    assert (result.status, miss.step, miss.quantity) == ("mismatch", 1, "parameter")


@pytest.mark.parametrize("strategy", ["zero1", "fsdp"])
def test_a_model_that_is_built_in_bf16_gets_an_fp32_master_copy(job_of, strategy):
    job = *custom("built_in_bf16", file="fine_tuned"), *MASTER.split(), f"parallelism={strategy}"
    run_verified(job_of, *job)
    (ours,) = expbench.predict([*job, *CPU, "world_size=2"])
    moments = 2 * 4 * 256 * 257 / 2
    assert ours.peak_by_category["optimizer_state"] >= moments


def test_a_chunked_loss_is_the_same_work(bench):
    whole, chunked = bench(*LLAMA.split(), "parallelism=single", "train.loss_chunks=1,2")
    assert workload_of(whole) == workload_of(chunked)


def test_tune_chunks_the_loss_where_memory_binds(command, tmp_path):
    """The logits of one sequence, with their copies, take 47 GiB."""
    model = hf(tmp_path, **SMALL_LLAMA | {"vocab_size": 2**20, "max_position_embeddings": 4096})
    job = *model, "model.lora.rank=4", "train.seq_len=4096", "train.batch_size=1", "world_size=1"
    job += "parallelism=single", "compiler=eager", "parallelism.checkpointing=off"
    answer = json.loads(
        command("tune", "--json", *job, "hardware=h200", "tune.memory_gib=30").stdout
    )
    best = answer["best"]["overrides"]
    assert (answer["candidates"], best["train.loss_chunks"]) == (2, "8")
    assert best["model.lora.rank"] == "4"


def test_a_chunked_loss_and_master_weights_under_tp(job_of):
    layout = "parallelism=tp parallelism.sequence_parallel=true parallelism.loss_parallel=true"
    run_verified(job_of, *f"{LLAMA} {MASTER} train.loss_chunks=2 {layout}".split())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        "model.lora.rank=4 train.precision=pure_bf16 parallelism=fsdp train.loss_chunks=4",
        f"{MASTER} parallelism=zero1 train.microbatches=2 train.loss_chunks=4 compiler=inductor",
        "train.precision=pure_fp16 train.master_weights=true",
    ],
)
def test_on_a_gpu(job_of, settings):
    model = "model=hf_gpt2", "model.size=tiny", "device=auto"
    assert job_of(*model, *settings.split(), "verify=true").verification.passed
