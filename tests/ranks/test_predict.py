"""`expbench predict`, against real ranks, a real H100, and figures in closed form."""

import json
import os
import random
import re
import sys
from itertools import product
from pathlib import Path

import pytest

import expbench
from expbench.config.hydra.compose import Composer, own_hydra_state
from expbench.config.validate import hardware_profile
from expbench.prediction import simulator
from expbench.prediction.command import resolve_for
from expbench.prediction.predictor import Predictor
from expbench.prediction.recording import record
from expbench.prediction.recording.repeats import Repeats
from expbench.results.prediction import Prediction
from support.jobs import custom
from support.marks import needs_browser
from support.pages import HOSTILE, texts
from support.paths import ROOT

GIB = 2**30
CPU = "hardware=h100", "hardware.device=cpu", "hardware.device_name=null"
LLAMA_8B = "model.size=8b hardware=h100 train.precision=bf16 parallelism.param_dtype=bf16"
FREE_LINKS = "hardware.intra_node_gb_s=1e9 hardware.intra_node_us=0"
FREE_HOST = " ".join(
    f"hardware.{x}_us=0" for x in ("operator", "dispatch", "collective", "pipeline")
)


@pytest.fixture(scope="module")
def predicted():
    """As expbench.predict, but the tests share their recordings and Hydra's own config."""
    predictor = Predictor()
    with own_hydra_state():
        composer = Composer()
        master = composer.master([])

    def predict(*overrides):
        settings = (word.partition("=") for word in " ".join(overrides).split())
        axes = [[f"{key}={value}" for value in values.split(",")] for key, _, values in settings]
        found = []
        for number, chosen in enumerate(product(*axes)):
            with own_hydra_state():
                job = composer.job(master, chosen, number).job
            profile = hardware_profile(job.hardware)
            blank = Prediction(overrides={}, status="ok", hardware=profile.name)
            found.append(predictor.predict(resolve_for(job, profile)[0], profile, blank))
        return found

    return predict


@pytest.mark.parametrize(
    "job",
    [
        "parallelism=ddp,zero1,fsdp,pp,cp train.microbatches=2 parallelism.split=layers "
        "model.args.layers=2",
        "parallelism=tp train.microbatches=2",
        "parallelism=fsdp parallelism.checkpointing=selective,all model.args.layers=2",
        "parallelism=ep model=moe model.args.routing=balanced model.args.layers=2",
        "parallelism=pp parallelism.checkpointing=all parallelism.split=layers "
        "train.precision=bf16 model.args.layers=8 train.seq_len=8 train.batch_size=2 "
        "model.args.vocab_size=64",
        "parallelism=fsdp model=hf_gpt2 model.size=tiny",
    ],
)
def test_memory_and_flops_are_those_of_real_ranks(bench, predicted, job):
    results = bench(*job.split(), "train.warmup=1", "train.steps=1")
    for real, ours in zip(results, predicted(job, *CPU), strict=True):
        assert ours.peak_bytes == pytest.approx(real.memory.peak_bytes, rel=0.03), real.overrides
        assert ours.flops_per_step == pytest.approx(real.model.flops_per_step, rel=0.03)
        assert sum(ours.peak_by_category.values()) == ours.peak_bytes


def test_it_agrees_with_a_real_h100_that_was_not_fitted(predicted):
    """The figures of docs/gpu.md."""
    job = "model.size=1b world_size=1 hardware=h100 train.precision=bf16 compiler=eager,inductor"
    measured = [(107.1, 34.2, 0.318), (92.7, 33.7, 0.367)]
    for ours, (step_ms, gib, mfu) in zip(predicted(job), measured, strict=True):
        assert ours.step_ms == pytest.approx(step_ms, rel=0.1)
        assert ours.step_ms_range[0] < step_ms < ours.step_ms_range[1]
        assert ours.peak_bytes / GIB == pytest.approx(gib, rel=0.05)
        assert ours.mfu * ours.step_ms == pytest.approx(mfu * step_ms, rel=0.01)


@pytest.mark.parametrize(
    ("precision", "casts", "tflops"), [("fp32", True, 989), ("bf16", False, 67)]
)
def test_mfu_is_of_the_dtype_that_a_model_chooses_itself(predicted, precision, casts, tflops):
    """The peaks are those of NVIDIA's datasheet."""
    job = f"model.args.casts={casts} train.precision={precision} train.batch_size=8192"
    model = custom("own_autocast", file="uneven")
    (ours,) = predicted(*model, job, "parallelism=single hardware=h100")
    achieved = ours.flops_per_step / ours.step_ms / 1e9
    assert ours.mfu == pytest.approx(achieved / tflops, rel=0.01) and ours.mfu < 1


@pytest.mark.skipif("EXPBENCH_MEASUREMENTS" not in os.environ, reason="needs published runs")
def test_it_agrees_with_some_published_runs_of_each_source(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import published

    # Its GPT's blocks are alike, and recording each would take ten times as long.
    monkeypatch.setattr("expbench.prediction.recording.repeats._KNOWN_CODE", "")
    rows, predictor = published.table("steps.csv"), Predictor()
    for source in ("torchtitan", "mpt", "vtrain", "playbook", "simumax"):
        with own_hydra_state():
            runs = published.runs([row for row in rows if row["source"] == source][:3])
        error = 0.3 if source == "vtrain" else 0.25  # vTrain's runs are predicted least well
        for run in runs:
            assert predictor.step_ms(run.job, run.profile) == pytest.approx(run.step_ms, rel=error)


def test_adams_state_and_the_weights_are_sharded_as_the_zero_paper_says(predicted):
    job = "model.size=8b hardware=h100 world_size=8 parallelism=ddp,zero1,fsdp"
    ddp, zero1, fsdp = (each.peak_by_category for each in predicted(job))
    weights = 4 * 8_030_261_248
    assert (ddp["parameters"], ddp["gradients"]) == (weights, weights)
    assert ddp["optimizer_state"] == pytest.approx(2 * weights, rel=1e-6)
    assert zero1["parameters"] == weights
    assert zero1["optimizer_state"] == pytest.approx(2 * weights / 8, rel=0.02)
    assert fsdp["optimizer_state"] == pytest.approx(2 * weights / 8, rel=1e-6)


def test_a_job_that_does_not_fit_still_has_a_time(predicted):
    ddp, fsdp = predicted(LLAMA_8B, "world_size=8 parallelism=ddp,fsdp")
    assert (ddp.fits, fsdp.fits) == (False, True) and ddp.step_ms > 0
    assert fsdp.peak_bytes < fsdp.reserved_bytes < fsdp.needed_bytes < fsdp.capacity_bytes
    (tight,) = predicted(
        LLAMA_8B, f"parallelism=fsdp hardware.memory_gib={fsdp.peak_bytes / GIB + 1}"
    )
    assert tight.peak_bytes < tight.capacity_bytes and not tight.fits


def test_fused_attention_keeps_no_scores_and_the_math_kernel_does(predicted):
    job = "hardware=h100 train.precision=bf16 train.batch_size=1 world_size=1 model.args.layers=1"
    jobs = predicted(job, "train.attention=auto,math train.seq_len=16384,32768")
    fused, longer, math, longer_math = (each.peak_bytes for each in jobs)
    assert 1.8 < longer / fused < 2 and 3.8 < longer_math / math < 4


@pytest.mark.parametrize(
    ("schedule", "stages"), [("gpipe", 1), ("1f1b", 1), ("interleaved_1f1b", 2)]
)
def test_the_bubble_is_megatrons(predicted, schedule, stages):
    """(p - 1) / (v m), from arxiv.org/abs/2104.04473, if the stages are equal."""
    (job,) = predicted(
        "model.size=8b model.args.vocab_size=8 hardware=h100 parallelism=pp world_size=4",
        f"parallelism.schedule={schedule} train.batch_size=8 train.microbatches=8",
        "train.mode=backward",
        FREE_LINKS,
        FREE_HOST,
    )
    bubble = job.breakdown_ms["bubble"]
    assert bubble / (job.step_ms - bubble) == pytest.approx(3 / (stages * 8), rel=0.03)


def test_llama_is_cut_inside_its_layers_when_it_has_too_few(predicted):
    job = "hardware=h100 parallelism=pp model.args.layers=1 world_size=4,5,8"
    assert [each.status for each in predicted(job)] == ["ok", "ok", "skipped"]


def test_buckets_hide_the_all_reduce_and_one_large_bucket_does_not(predicted):
    job = "model.size=8b model.args.vocab_size=8 hardware=h100 world_size=16 train.precision=bf16"
    small, one = predicted(job, "train.batch_size=4 parallelism.bucket_cap_mb=200,1000000")
    # A ring sends 2 (n - 1) / n of the gradients, here at 85% of 400 GB/s or 74% of NVLink's 450.
    ring_ms = 1000 * 2 * 15 / 16 * 4 * 6.98e9 / (0.74 * 450e9)
    assert one.breakdown_ms["communication"] == pytest.approx(ring_ms, rel=0.05)
    assert small.breakdown_ms["communication"] < ring_ms / 3


def test_a_slow_network_costs_only_the_axes_that_cross_it(predicted):
    job = "parallelism=fsdp_tp parallelism.tp=8 hardware.inter_node_gbit_s=3200,100 world_size=8,64"
    node, nodes, slow_node, slow_nodes = predicted(LLAMA_8B, job)
    assert slow_node.step_ms == node.step_ms and slow_nodes.step_ms > 5 * nodes.step_ms
    # Two gathers and a reduce-scatter of 16 GB in all, of which 7/8 enter a node, at 85% of 12.5.
    assert slow_nodes.step_ms == pytest.approx(1000 * 3 * 16.06 * 7 / 8 / 10.6, rel=0.1)


def test_a_small_step_is_bound_by_the_host_until_cuda_graphs_replay_it(predicted):
    job = "hardware=h100 world_size=1 train.batch_size=1 compiler=eager,cudagraphs"
    eager, replayed = predicted(job, "train.precision=bf16")
    assert eager.breakdown_ms["host"] > eager.step_ms / 2
    assert replayed.step_ms < eager.step_ms / 2


def test_each_technique_moves_what_it_is_for(predicted):
    def with_(*settings):
        job = "parallelism=fsdp_tp parallelism.sequence_parallel=true train.seq_len=8192"
        job += " model.args.layers=4 model.args.vocab_size=16384"  # the head's usual share
        chosen = dict(each.split("=") for each in (*f"{LLAMA_8B} {job}".split(), *settings))
        (found,) = predicted(*(f"{key}={value}" for key, value in chosen.items()))
        assert sum(found.breakdown_ms.values()) == pytest.approx(found.step_ms)
        return found.breakdown_ms | found.peak_by_category

    eager, compiled = with_(), with_("compiler=inductor")
    assert compiled["memory_bound"] < 0.7 * eager["memory_bound"]
    assert compiled["matmul"] == pytest.approx(eager["matmul"])
    assert compiled["activations"] < eager["activations"]
    float8 = with_("compiler=inductor", "train.precision=float8")
    assert 0.5 < float8["matmul"] / eager["matmul"] < 0.65
    overlapped = with_("compiler=inductor", "parallelism.async_tp=true")
    assert overlapped["communication"] < 0.7 * compiled["communication"]
    assert 1.2 < with_("parallelism.checkpointing=all")["matmul"] / eager["matmul"] < 4 / 3
    ring = with_("parallelism.cp=4", "train.seq_len=32768")
    assert ring["attention"] == pytest.approx(4 * eager["attention"], rel=0.02)
    assert with_("parallelism.offload=true")["optimizer_state"] == 0


def test_a_split_sequence_attends_to_every_key_with_or_without_a_ring(predicted):
    job = "hardware=h100 parallelism=cp model.args.layers=1 train.seq_len=1024 world_size=1,4"
    for kernel in ("precision=bf16", "precision=fp32", "attention=math"):
        whole, split = predicted(job, f"train.{kernel}")
        # Without a ring, a rank skips the keys that come after its chunk.
        assert 0.6 < split.flops_per_step / whole.flops_per_step <= 1


def test_tensor_parallelism_sends_its_inputs_in_the_dtype_of_autocast(bench):
    job = "parallelism=tp parallelism.sequence_parallel=true model.args.layers=2 train.seq_len=8"
    job += " train.warmup=1 train.steps=1"
    fp32, bf16 = bench(*job.split(), "model.args.vocab_size=2", "train.precision=fp32,bf16")
    sent = bf16.communication.predicted_tx_bytes / fp32.communication.predicted_tx_bytes
    assert 0.5 < sent < 0.62  # the embedding's output and the norms' gradients stay in fp32


def test_many_microbatches_take_as_long_as_when_each_is_simulated(predicted, monkeypatch):
    job = LLAMA_8B, "parallelism=fsdp,ddp train.batch_size=9 train.microbatches=9"
    quick = predicted(*job)

    def each_one(rank, job):
        for number in range(job.microbatches):
            rank.run(simulator.Action(0, "F", number))
            rank.run(simulator.Action(0, "B", number))

    monkeypatch.setattr(simulator, "_accumulate", each_one)
    for short, whole in zip(quick, predicted(*job), strict=True):
        assert (short.step_ms, short.peak_bytes) == (pytest.approx(whole.step_ms), whole.peak_bytes)


@pytest.mark.parametrize(
    "job",
    [
        "parallelism=fsdp_tp parallelism.sequence_parallel=true compiler=inductor",
        "parallelism=fsdp_pp parallelism.checkpointing=2",
        "model=moe parallelism=fsdp_ep",
    ],
)
def test_recording_one_of_like_blocks_gives_what_recording_all_does(job, monkeypatch):
    job, skipped = f"{job} model.args.layers=6 hardware=h100 train.precision=bf16", []

    def counting(*arguments):
        skipped.append(len((repeats := Repeats(*arguments)).templates))
        return repeats

    monkeypatch.setattr(record, "Repeats", counting)
    (quick,) = expbench.predict(job)
    assert len(skipped) == 1 and skipped[0] >= 2
    monkeypatch.setattr(record, "Repeats", lambda model, *_: Repeats(model, [], ()))
    (whole,) = expbench.predict(job)
    assert quick.flops_per_step == whole.flops_per_step
    assert quick.step_ms == pytest.approx(whole.step_ms, rel=0.005)
    assert quick.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.001)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [("plain", 6 * 8), ("indexed", 9 * 8), ("narrowing", 3 * 8 + 3 * 4), ("side_by_side", 33)],
)
def test_blocks_that_only_look_alike_are_each_recorded(predicted, kind, rows):
    model = custom("stack", file="weightless")
    (job,) = predicted(
        *model, f"model.args.kind={kind} hardware=h100 world_size=1 train.batch_size=8"
    )
    assert job.flops_per_step == 3 * 2 * rows * 32 * 32
    assert job.peak_by_category["parameters"] == 4 * 6 * (32 * 32 + 32)


@pytest.mark.parametrize(
    ("file", "function", "status", "words"),
    [
        ("counted", "custom_operator", "ok", "arithmetic of counted.square is unknown"),
        ("plain", "branching", "ok", "reads the value of a tensor"),
        ("plain", "recurrent", "ok", "recurrent layer"),
        ("plain", "depthwise", "ok", "convolution is costed"),
        ("loaded", "sentences", "ok", "loaded in no time"),
        ("own_steps", "muon", "ok", ""),
        ("ordinary", "lazy", "ok", ""),
        ("counted", "flex", "unmodelled", "flex_attention depends on the functions"),
        ("weightless", "with_a_teacher_outside", "unmodelled", "neither the module nor the loss"),
        ("ordinary", "sparse", "unmodelled", "sparse tensor"),
        ("own_steps", "gan", "unmodelled", "backward exactly once"),
    ],
)
def test_what_is_assumed_or_cannot_be_modelled_is_said(predicted, file, function, status, words):
    (job,) = predicted(*custom(function, file=file), "hardware=h100 train.precision=bf16")
    said = " ".join(filter(None, [job.error, *job.warnings]))
    assert job.status == status and words in said and bool(said) == bool(words), said
    assert (job.step_ms is None) == (status != "ok")


def test_an_unpadded_vocabulary_is_warned_of(predicted):
    job = "hardware=h100 train.precision=bf16 model.args.layers=1 model.args.vocab_size=50257,50304"
    assert [["no multiple of 8" in x for x in each.warnings] for each in predicted(job)] == [
        [True],
        [],
    ]


def test_json_has_the_jobs_in_sweep_order_and_nothing_else(command):
    model = *custom("selecting", file="weightless"), "model.args.selects=false,true"
    status, output, errors = command("predict", "-m", *model, "hardware=h100,b200", "--json")
    jobs = json.loads(output)["jobs"]
    assert status == 1 and "A model may print." in errors
    assert [(job["overrides"]["hardware"], job["status"]) for job in jobs] == [
        ("h100", "ok"),
        ("b200", "ok"),
        ("h100", "unmodelled"),
        ("b200", "unmodelled"),
    ]
    assert jobs[0]["flops_per_step"] == 2 * 2 * 64 * 8 * 8  # the mask kept its values
    assert "aten.index depends on the values" in jobs[2]["error"] and jobs[2]["step_ms"] is None
    assert not Path("outputs").exists()


def test_a_huge_model_that_fails_to_build_is_not_built_again_with_weights(command):
    model = custom("huge_and_broken", file="weightless")
    status, output, errors = command("predict", *model, "hardware=h100")
    assert status == 1 and errors.count("Built once.") == 1
    assert "weightless.py:" in output and "no attribute 'in_feature'" in " ".join(output.split())


def test_days_and_cost_follow_from_the_tokens_and_the_price(command):
    job = "world_size=16 train.global_batch_size=64 train.seq_len=512 hardware=h100 repeats=5"
    job += " train.precision=bf16 predict.tokens=1e12 predict.price_per_gpu_hour=2.5"
    job += " model.args.layers=1"
    (found,) = expbench.predict(job)
    hours = 1e12 / (64 * 512) * found.step_ms / 3.6e6
    assert (found.days, found.cost) == pytest.approx((hours / 24, hours * 16 * 2.5))
    assert found.warnings == ["repeats has no effect on a prediction."]
    status, output, _ = command("predict", *job.split())
    assert status == 0 and "nothing was run" in output and f"{found.cost:,.0f}" in output


@pytest.fixture(scope="module")
def anchor(bench):
    (result,) = bench("parallelism=fsdp", "model.args.layers=1")
    return result, f"predict.anchor={bench.directory}"


def test_an_anchor_is_predicted_at_its_own_time_and_scales_the_others(anchor):
    result, key = anchor
    job = [*CPU, "parallelism=fsdp", "model.args.layers=1", "world_size=2,1024"]
    plain, (same, large) = expbench.predict(job), expbench.predict([*job, key])
    assert same.step_ms == pytest.approx(result.step_ms.mean)
    assert large.step_ms / plain[1].step_ms == pytest.approx(same.step_ms / plain[0].step_ms)
    assert sum(large.breakdown_ms.values()) == pytest.approx(large.step_ms)
    with pytest.raises(expbench.ConfigError, match="which is not hardware=h100"):
        expbench.predict(["hardware=h100", key])


@needs_browser
def test_the_page_draws_measured_and_predicted_points_differently(anchor, command, browser):
    job = *CPU, anchor[1], "model.args.layers=1", "world_size=2,8,64", "parallelism=fsdp"
    note = f"+env.NOTE=plain,{json.dumps(HOSTILE[0])}"
    assert command("predict", "-m", *job, note, "--html", "page.html")[0] == 0
    browser.get(Path("page.html").absolute().as_uri())
    titles = texts(browser, "figure:has(.main-svg) figcaption")
    assert titles == ["Scaling", "Time against memory", "Where the predicted step goes"]
    series = browser.execute_script(
        "return [...document.querySelectorAll('.chart')].slice(0, 2).flatMap(each => each.data)"
    )
    symbols = {(x["name"].split()[0], str(x["marker"]["symbol"])) for x in series}
    assert symbols == {("predicted", str(["circle-open"] * 3)), ("measured", "diamond")}
    assert "pwned" not in browser.title and len(texts(browser, "#predictions tr")) == 7


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.size=8b", "predict needs hardware=NAME (a100_40gb,"),
        ("hardware=h1000", "Did you mean hardware=h100?"),
        ("hardware=h100 hardware.gpus_per_nod=4", "Did you mean hardware.gpus_per_node?"),
        ("hardware=h100 hardware.inter_node_gbit_s=0", "use a number above 0"),
        ("hardware=h100 hardware.tflops.bf16=-1", "hardware.tflops.bf16=-1"),
        ("hardware.gpus_per_node=4", "choose a profile"),
        ("hardware.file=nowhere.yaml", "nowhere.yaml: No such file"),
        ("hardware=h100 device=cpu", "is for device=cuda"),
        ("hardware=h100 predict.price_per_gpu_hour=2", "set predict.tokens"),
        ("hardware=h100 predict.anchor=.", "There is no result.json"),
        ("hardware=h100 world_size=3 parallelism=fsdp_tp", "needs a multiple"),
        ("hardware=h100 task=collectives", "task=collectives cannot be predicted"),
    ],
)
def test_bad_input_is_refused_before_torch_is_imported(command, monkeypatch, overrides, words):
    monkeypatch.setitem(sys.modules, "expbench.prediction.predictor", None)
    status, output, errors = command("predict", *overrides.split())
    assert (status, output) == (2, "") and words in errors and errors.count("\n") == 1


def test_expandable_segments_reserve_only_what_tensors_take(predicted):
    job = "model.args.layers=1 hardware=h100 world_size=1"
    (usual,) = predicted(job)
    (expandable,) = predicted(job, "+env.PYTORCH_ALLOC_CONF='expandable_segments:True'")
    assert usual.reserved_bytes > expandable.reserved_bytes == usual.peak_bytes


def test_the_callers_random_numbers_go_on_as_they_would():
    state = random.getstate()
    expbench.predict("model.args.layers=1 hardware=h100 train.seq_len=8")
    assert random.getstate() == state


def test_a_gpu_without_float8_is_skipped_with_the_reason():
    job = "model.args.layers=1 train.precision=float8 hardware=a100_80gb,mi300x"
    old, new = expbench.predict(job)
    assert old.status == "skipped" and "no speed for float8" in old.error
    assert new.status == "ok" and "No run on hardware=mi300x" in new.warnings[-1]


def test_a_real_sweep_warns_before_it_launches_what_will_not_fit(command):
    cluster = "cluster=slurm", "cluster.gpus_per_node=8", "cluster.gpu_type=h100"
    job = "model.size=8b", "world_size=8", "parallelism=fsdp,ddp", "train.precision=bf16"
    status, output, _ = command("-m", *cluster, *job, "cluster.dry_run=true")
    assert status == 0 and output.count("predicted not to fit") == 1
    said = r"Job 1 is predicted not to fit: a rank needs 1[56]\d GiB, and h100 has 79.2 GiB"
    assert re.search(said, output)
