"""The simulator, on a recording made by hand whose memory can be counted."""

from dataclasses import replace

import pytest

from expbench.config.hydra.compose import Composer, own_hydra_state
from expbench.config.validate import hardware_profile
from expbench.prediction import simulator
from expbench.prediction.command import resolve_for
from expbench.prediction.events import (
    LOSS,
    Allocation,
    Gradient,
    MatmulCall,
    Operator,
    Parameter,
    Recording,
    Segment,
    Unmodelled,
    Update,
)
from expbench.prediction.fit import add_fit
from expbench.prediction.requests import two_steps
from expbench.results.prediction import Prediction

MIB = 2**20
LAYERS, WEIGHT, SAVED, OUTPUT = 8, 64 * MIB, 96 * MIB, 12 * MIB


def stack(layers=LAYERS, **facts):
    """Like blocks that share their events, and so all name the same input."""
    matmul = Operator("mm", {0: MIB}, {}, MatmulCall(1, 8192, 4096, 4096, "bf16"))
    forward = [Allocation(1, SAVED, "activations"), Allocation(2, OUTPUT, "activations"), matmul]
    backward = [Allocation(3, WEIGHT, "temporary"), matmul, matmul, Gradient(0)]
    backward += [Allocation(1, -SAVED, "activations"), Allocation(4, -OUTPUT, "activations")]
    segments = []
    for name in (f"layers.{number}" for number in range(layers)):
        weight = Parameter(f"{name}.weight", WEIGHT // 2, 2, 2, True)
        segments.append(Segment(name, True, [weight], OUTPUT, forward, backward))
    update = Update([Operator("step")], layers, layers * WEIGHT // 2, 2 * layers * WEIGHT)
    return Recording([*segments, Segment(LOSS)], update, 0, 0, 1, "bf16", True, False, [], **facts)


@pytest.fixture(scope="module")
def resolved():
    with own_hydra_state():
        composer = Composer()
        master = composer.master([])

    def resolve(overrides):
        with own_hydra_state():
            job = composer.job(master, ["hardware=h100", *overrides.split()], 0).job
        profile = hardware_profile(job.hardware)
        return resolve_for(job, profile)[0], profile

    return resolve


def fullest(job, profile, recording):
    return max(simulator.simulate(job, profile, recording), key=lambda timeline: timeline.peak)


def fit(job, profile, recording):
    prediction = Prediction(overrides={}, status="ok", hardware="")
    add_fit(prediction, simulator.simulate(job, profile, recording), job, profile)
    return prediction


@pytest.mark.parametrize("fact", ["keeps_gradients", "never_frees_gradients"])
@pytest.mark.parametrize(("data", "shards"), [("none", 1), ("fsdp", 4)])
def test_old_gradients_are_held_beside_the_activations(resolved, fact, data, shards):
    job = resolved(f"parallelism.data={data} world_size={shards}")
    plain, kept = fullest(*job, stack()), fullest(*job, stack(**{fact: True}))
    assert plain.held_at_peak["gradients"] <= WEIGHT
    assert kept.held_at_peak["gradients"] >= LAYERS * WEIGHT / shards


@pytest.mark.parametrize(
    ("data", "fact", "is_slower"),
    [("ddp", "syncs_every_microbatch", True), ("fsdp", "skips_sync", False)],
)
def test_gradients_are_reduced_as_often_as_the_script_does(resolved, data, fact, is_slower):
    slow = "hardware.intra_node_gb_s=1 train.batch_size=8 train.microbatches=8"
    job = resolved(f"parallelism={data} world_size=4 {slow}")
    plain, other = fullest(*job, stack()), fullest(*job, stack(**{fact: True}))
    # FSDP gathers twice for each reduction, so it saves 7 of 24 collectives.
    assert other.device / plain.device == pytest.approx(8 if is_slower else 17 / 24, rel=0.1)
    if not is_slower:
        assert other.held_at_peak["gradients"] >= LAYERS * WEIGHT


@pytest.mark.parametrize(
    "layout",
    ["ddp", "zero1", "fsdp", "fsdp1", "pp", "pp parallelism.schedule=zero_bubble"],
)
def test_the_allocator_is_asked_for_the_tensors_that_the_peak_counts(resolved, layout):
    job = resolved(f"parallelism={layout} world_size=2 train.batch_size=8 train.microbatches=8")
    timeline, live, most = fullest(*job, stack()), {}, 0
    for number, size, _ in two_steps(timeline.memory.log):
        if size:
            live[number] = size
            most = max(most, sum(live.values()))
        else:
            del live[number]
    in_flight = 2 * WEIGHT if layout == "fsdp1" else 0
    assert timeline.peak <= most <= timeline.peak + in_flight


def test_a_job_fits_in_less_than_it_reserves_when_there_is_room(resolved):
    job, profile = resolved("parallelism=single hardware.context_gib=0")
    recording = stack()
    # Blocks that are cached for small activations cannot serve the update's larger request.
    scratch = [Allocation(9, 1024 * MIB, "temporary"), Allocation(9, -1024 * MIB, "temporary")]
    recording = replace(recording, update=replace(recording.update, events=scratch))
    roomy, peak = fit(job, profile, recording), fullest(job, profile, recording).peak
    assert roomy.reserved_bytes > 1.1 * peak and not roomy.warnings
    tight = fit(job, replace(profile, memory_gib=0.97 * roomy.reserved_bytes / 2**30), recording)
    assert tight.fits and "releases its cached memory" in tight.warnings[0]
    assert not fit(job, replace(profile, memory_gib=0.99 * peak / 2**30), recording).fits
    assert fit(job, replace(profile, allocator_overhead=0.5), recording).needed_bytes == 1.5 * peak


@pytest.mark.parametrize(
    "schedule", ["gpipe", "1f1b", "interleaved_1f1b", "looped_bfs", "zero_bubble", "zero_bubble_v"]
)
def test_a_long_pipeline_is_as_when_each_microbatch_is_played(resolved, monkeypatch, schedule):
    layout = f"parallelism=pp world_size=4 parallelism.schedule={schedule}"
    job = resolved(f"{layout} train.batch_size=100 train.microbatches=100")
    quick = fullest(*job, stack())
    monkeypatch.setattr(simulator, "_FEW_ROUNDS", 100)
    whole = fullest(*job, stack())
    assert quick.device == pytest.approx(whole.device, rel=0.01)
    assert quick.peak == whole.peak


def test_sizes_have_an_answer_or_a_refusal(resolved):
    layout = "parallelism=pp world_size=4 train.batch_size={0} train.microbatches={0}"
    few, many = (fullest(*resolved(layout.format(n)), stack()) for n in (1000, 100_000))
    assert many.device == pytest.approx(100 * few.device, rel=0.01)
    with pytest.raises(Unmodelled, match="takes 512 at most"):
        fullest(*resolved(layout.format(8)), stack(layers=600))
