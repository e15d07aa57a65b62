"""The changes that would make a job fit: each is typed in again, as a user would."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from expbench.cli import main
from expbench.config.errors import Conflict
from expbench.config.hydra.compose import Composer, own_hydra_state
from expbench.config.keys import flatten, parse_override
from expbench.config.validate import hardware_profile
from expbench.prediction.fixes.finding import find_fixes
from expbench.prediction.fixes.options import ModelOptions
from expbench.prediction.predictor import Predictor
from expbench.prediction.resolve import resolve_for
from expbench.report.fixes import fix_lines
from expbench.results.prediction import Prediction, Traits
from expbench.sweep.fixes import Shortage
from expbench.sweep.tasks import check_job, identity, unused_settings
from support.paths import FACTORIES, SCRIPTS
from support.planning import resolved_job

GIB = 2**30
NO_LIBRARIES = "hardware=h100 hardware.context_gib=0 hardware.communicator_gib=0"
NO_LIBRARIES += " predict.fixes_s=600"
LLAMA = f"{NO_LIBRARIES} model.args.layers=2"
ALONE = f"{LLAMA} parallelism=single"
PREDICTOR = Predictor()


@pytest.fixture(scope="module")
def shortage_of():
    with own_hydra_state():
        composer = Composer()
        master = composer.master([])

    def compose(*overrides):
        words = " ".join(overrides).split()
        with own_hydra_state():
            job = composer.job(master, words, 0).job
        profile = hardware_profile(job.hardware)
        return Shortage(resolve_for(job, profile)[0], profile, dict(map(parse_override, words)))

    return compose


@pytest.fixture(autouse=True)
def _only_one_fix(monkeypatch):
    monkeypatch.setattr("expbench.prediction.fixes.finding._KEPT_SHARE", 1)
    monkeypatch.setattr("expbench.prediction.fixes.search._MAX_SEARCHES", 1)


def predict(shortage):
    blank = Prediction(overrides={}, status="ok", hardware="")
    return PREDICTOR.predict(shortage.job, shortage.profile, blank)


def with_share(shortage, share):
    """On a GPU that has this share of what the job's tensors take."""
    memory_gib = share * predict(shortage).peak_bytes / GIB
    return replace(shortage, profile=replace(shortage.profile, memory_gib=memory_gib))


def in_effect(job):
    ignored = {*unused_settings(job), "parallelism.name", "cluster.threads_per_rank"}
    return {key: value for key, value in flatten(job).items() if key not in ignored}


@pytest.mark.parametrize(
    "given",
    [
        "parallelism=single train.batch_size=12 train.attention=math",
        "world_size=4 train.global_batch_size=24 stock=true",
        "parallelism=ddp parallelism.data=zero1 world_size=2 train.microbatches=2",
        "parallelism=hsdp parallelism.wrap=root",
        "parallelism=tp world_size=2",
        "parallelism=pp world_size=2 parallelism.schedule=gpipe train.batch_size=32",
    ],
)
def test_the_overrides_give_the_job_that_was_predicted_with_the_same_batch(shortage_of, given):
    shortage, chance, checked = shortage_of(LLAMA, given), random.Random(0), 0
    options = ModelOptions(shortage, Traits(blocks=2, reads_tokens=True))
    levels = [levels[:3] for _, levels in options.options() if levels]
    while checked < 6:
        chosen = [chance.choice(each) for each in levels if chance.random() < 0.4]
        with suppress(Conflict):
            changed = options.changed({key: x[key] for x in chosen for key in x})
            checked += 1
            try:
                typed = shortage_of(LLAMA, given, *changed.overrides).job
                check_job(typed)
            except Conflict as conflict:
                pytest.fail(f"{changed.overrides}: {conflict}")
            assert in_effect(typed) == in_effect(changed.job), changed.overrides
            assert typed.global_batch_size == shortage.job.global_batch_size


@pytest.mark.parametrize(
    ("given", "share", "first"),
    [
        (f"{ALONE} train.batch_size=512", 0.4, ["train.microbatches=4"]),
        (
            f"{ALONE} train.batch_size=1 train.seq_len=4096 model.args.vocab_size=65536",
            0.4,
            ["train.loss_chunks=8"],
        ),
        (
            f"{ALONE} train.batch_size=1 train.seq_len=4096 train.attention=math",
            0.4,
            ["train.attention=auto"],
        ),
        (
            f"{LLAMA} model.args.ffn_width=131072 train.batch_size=1 train.seq_len=8",
            0.8,
            ["parallelism=zero1"],
        ),
    ],
    ids=["activations", "logits", "attention scores", "optimizer state"],
)
def test_the_first_fix_treats_the_cause_and_leaves_a_margin(shortage_of, given, share, first):
    shortage = with_share(shortage_of(given), share)
    shortage.available_ranks = shortage.job.processes
    fixes, _ = find_fixes(PREDICTOR, shortage, 600)
    assert fixes[0].overrides == first and fixes[0].fits
    changed = replace(shortage_of(given, *first), profile=shortage.profile)
    before, after = predict(shortage), predict(changed)
    assert after.fits and after.peak_bytes == fixes[0].peak_bytes < 0.9 * after.capacity_bytes
    assert fixes[0].time_ratio == pytest.approx(after.step_ms / before.step_ms)


@pytest.mark.parametrize("factory", ["batch_norm", "contrastive"])
def test_a_model_that_compares_samples_keeps_its_microbatch(shortage_of, factory):
    given = f"{NO_LIBRARIES} parallelism=single model.factory={FACTORIES}/large.py:{factory}"
    shortage = with_share(shortage_of(given, "train.batch_size=64"), 0.7)
    fixes, notes = find_fixes(PREDICTOR, shortage, 600)
    assert fixes[0].fits and "compares samples" in notes[0]
    for fix in fixes:
        assert shortage_of(given, "train.batch_size=64", *fix.overrides).job.microbatch_size == 64


def test_memory_that_a_real_run_needed_beyond_the_prediction_is_added(shortage_of):
    shortage = shortage_of(ALONE, "train.batch_size=512")
    peak = predict(shortage).peak_bytes

    def after_failing_at(needed):
        failed = replace(shortage, allocator_bytes=peak // 2, measured_bytes=round(needed))
        return find_fixes(PREDICTOR, replace(failed, has_run_out=True), 600)

    (usual, *_), no_notes = after_failing_at(0.6 * peak)
    (careful, *_), notes = after_failing_at(1.3 * peak)
    assert careful.peak_bytes + 0.3 * peak < peak / 2
    assert careful.peak_bytes < usual.peak_bytes and "include the gap" in notes[0] and not no_notes
    fixes, notes = after_failing_at(10 * peak)
    assert not fixes and "Look for a leak" in notes[0]


def test_more_ranks_are_ranked_by_gpu_hours_and_not_by_step_time(shortage_of, monkeypatch):
    monkeypatch.setattr("expbench.prediction.fixes.finding._KEPT_SHARE", 0)
    shortage = with_share(shortage_of(ALONE, "train.batch_size=512"), 0.7)
    same, more = find_fixes(PREDICTOR, shortage, 600)[0]
    assert (same.rank_ratio, more.rank_ratio) == (1, 2) and more.time_ratio < same.time_ratio
    assert {"world_size=2", "train.batch_size=256"} <= set(more.overrides)


def test_what_fits_only_without_the_margin_comes_last_and_says_so(shortage_of):
    given = f"{NO_LIBRARIES} hardware.allocator_overhead=0 train.precision=fp16 world_size=2"
    given += f" model.factory={FACTORIES}/large.py:wide train.batch_size=2"
    sharded = with_share(shortage_of(given, "parallelism=fsdp parallelism.checkpointing=all"), 1.04)
    fixes, _ = find_fixes(PREDICTOR, replace(shortage_of(given), profile=sharded.profile), 600)
    assert [(fix.fits, fix.rank_ratio) for fix in fixes] == [(True, 2), (False, 1)]
    assert "This may fit too, but leaves little room for error:" in fix_lines(fixes)


def test_a_sweep_tells_the_suggested_strategies_of_a_script_apart():
    script = f"script.path={SCRIPTS}/work.py", "world_size=2"
    jobs = [resolved_job(*script, f"parallelism={name}") for name in ("ddp", "zero1", "fsdp")]
    assert len(set(map(identity, jobs))) == 3


def test_when_the_time_is_up_it_says_so(shortage_of):
    shortage = with_share(shortage_of(ALONE, "train.batch_size=512"), 0.4)
    fixes, notes = find_fixes(PREDICTOR, shortage, 0)
    assert not fixes and "predict.fixes_s" in notes[-1]


def test_if_nothing_fits_it_gives_the_nearest_and_a_larger_batch_that_would(shortage_of):
    given = f"{NO_LIBRARIES} parallelism=single model.factory={FACTORIES}/large.py:wide"
    given += " train.precision=fp16"  # which rules out offloading
    shortage = with_share(shortage_of(given, "train.batch_size=2"), 0.25)
    fixes, notes = find_fixes(PREDICTOR, shortage, 600)
    (nearest,) = fixes
    assert not nearest.fits and nearest.peak_bytes < predict(shortage).peak_bytes
    assert fix_lines(fixes)[0].startswith("No change that keeps the global batch")
    larger = shortage_of(given, "train.batch_size=2", notes[-1].partition("this fits: ")[2])
    assert larger.job.global_batch_size > 2 and predict(replace(shortage, job=larger.job)).fits


def test_predict_ends_with_the_fixes_of_a_few_jobs_within_100_columns(capfd, monkeypatch, piped):
    monkeypatch.setattr("expbench.prediction.fixes.finding.MAX_JOBS", 1)
    monkeypatch.setattr("expbench.prediction.predictor.Predictor", lambda _: PREDICTOR)
    monkeypatch.setattr("expbench.cli.interrupt_on_signals", lambda: None)
    sweep = "predict.tokens=1e12 predict.price_per_gpu_hour=2 world_size=1,2"
    sweep += " train.batch_size=512 hardware.memory_gib=6,6.1 train.lr=0.00001,0.1 -m"

    def output(*flags):
        with own_hydra_state():
            assert main(["predict", *LLAMA.split(), *sweep.split(), *flags]) == 0
        return capfd.readouterr().out

    jobs, text = json.loads(output("--json"))["jobs"], output()
    (searched,) = [job for job in jobs if job["fixes"]]
    assert all("by itself" in job["fix_notes"][0] for job in jobs if job is not searched)
    assert max(map(len, text.splitlines())) <= 100
    assert f"1. {' '.join(searched['fixes'][0]['overrides'])}\n" in text.split("nothing was run")[1]
