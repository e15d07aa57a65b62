"""Each rule for a watched run, on simulated jobs with one fault or none."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from expbench.diagnose.trace.reading import Reading
from expbench.watch.analysis import analyze_run
from expbench.watch.findings.intervals import best_interval
from expbench.watch.reading.run import read_run
from support.planted_watch import MIB, Job
from support.simulated_gpu import Gpu

ALL = slice(None)


@pytest.fixture
def findings(tmp_path):
    return lambda job, **options: analyze_run(read_run(job.finish(tmp_path, **options)))[0].findings


@pytest.fixture
def only(findings):
    def the_finding(job, kind, rank, step, within=1):
        (found,) = findings(job)
        assert (found.kind, found.rank) == (kind, rank), found.message
        assert found.step == pytest.approx(step, abs=within), found.message
        return found

    return the_finding


@pytest.mark.parametrize("seed", range(12))
def test_drift_and_random_slow_steps_are_no_fault(findings, seed):
    job = Job(ranks=1 + seed % 4, seed=seed, noise=0.2)
    for factor in (1.3, 2.0):
        first, ranks = job.random.integers(20, 200), ALL if seed % 2 else 0
        job.scale((ranks, slice(first, first + 45)), factor ** (1 if factor > 1.5 else 0.5))
    for phase in ("forward", "backward"):
        job[f"{phase}_ms"][:] += (job.random.random((job.ranks, 300)) < 0.01) * 30
    job["gc_ms"][0, 77] = 150
    job["other_ms"][0, 77] += 150
    assert findings(job) == []


def test_what_a_healthy_job_does_is_no_fault(findings):
    job = Job()
    job.scale((ALL, slice(4)), 20)
    job["compiles"][:, [0, 1, 50]] = 1
    job["traced"][:, 100:120] = 1
    job.scale((ALL, slice(100, 120)), 5)
    job["evaluation_ms"][0, 50::50], job["checkpoint_ms"][0, 60::60] = 900, 400
    job["other_ms"][0, 60::60] += 200
    job["data_ms"][:, ::40] += 120  # an epoch's workers start
    job["cpu_ms"][:, ::40] += 30
    job["elements"][:, 200:] *= 4
    job.scale((ALL, slice(200, None)), 5)
    job["host_memory_bytes"][:] += 200 * MIB * (1 - np.exp(-np.arange(300) / 25))
    job["host_memory_bytes"][:, 150:] += 90 * MIB
    assert findings(job) == []


@pytest.mark.parametrize("ranks", [2, 3, 4, 40])
@pytest.mark.parametrize(
    ("phase", "waits_in", "replicas", "cause"),
    [
        ("data", "backward", None, "data"),
        ("forward", "backward", None, "compute"),
        ("other", "forward", None, "compute"),  # FSDP's all-gather, or DDP's buffers
        ("data", "forward", None, "data"),
        ("forward", "other", 1, "compute"),  # gradients reduced by hand, on an accelerator
        ("other", "communication", 1, "compute"),
    ],
)
def test_a_straggler_is_not_mistaken_for_those_that_wait(
    only, ranks, phase, waits_in, replicas, cause
):
    job = Job(ranks, waits_in=waits_in, replicas=replicas or ranks)
    job[f"{phase}_ms"][1, 130:] += 20
    found = only(job, "straggler", 1, 130)
    assert (found.cause, found.phase, found.ranks, found.last_step) == (cause, phase, [1], None)
    assert found.at_stake_ms == pytest.approx(20, rel=0.15)


def test_a_straggler_that_comes_and_goes_is_one_finding(only):
    job = Job()
    job["data_ms"][2, 50:90] += 20
    job["data_ms"][2, 150:200] += 20
    found = only(job, "straggler", 2, 50)
    assert (found.last_step, found.lost_s) == (199, pytest.approx(90 * 0.02, rel=0.05))


def test_the_ranks_of_a_slow_node_are_one_finding(findings):
    job = Job(32)
    job.scale((slice(8, 16), slice(100, None)), 4)
    (found,) = findings(job)
    assert (found.kind, found.ranks, found.step) == ("straggler", list(range(8, 16)), 100)


def test_a_mild_straggler_counts_if_it_lasts(findings):
    job = Job(steps=20_000, noise=0.03)
    job.scale((1, slice(500, 700)), 1.4)
    job.scale((3, slice(4000, None)), 1.4)
    assert [(x.kind, x.ranks, x.step) for x in findings(job)] == [("straggler", [3], 4000)]


@pytest.mark.parametrize("first", [0, 120])
def test_longer_sequences_on_one_rank(only, first):
    job = Job()
    job["elements"][3, first:] *= 3
    job.scale((3, slice(first, None)), 3, ["forward", "backward"])
    assert only(job, "straggler", 3, first).cause == "uneven_inputs"


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(("ranks", "kind"), [(2, "straggler"), (ALL, "garbage_collection")])
def test_garbage_collection(only, every, ranks, kind):
    job = Job()
    for name in ("gc_ms", "other_ms"):
        job[name][ranks, 100::every] += 60
        job[name][2, 20] += 100  # as any process has
    assert only(job, kind, None if ranks is ALL else 2, 100).cause == "garbage_collection"


def test_workers_that_cannot_keep_up_are_a_straggler_and_no_stall(only):
    job = Job()
    job["data_ms"][1, 100::2] += 50
    assert only(job, "straggler", 1, 100).cause == "data"


def test_the_stages_of_a_pipeline_may_differ(findings):
    job = Job(replicas=1, waits_in="other")
    job.scale((3, ALL), 4, ["forward"])
    job["elements"][1:] *= 100
    assert findings(job) == []


def test_a_slow_accelerator_shows_in_its_own_times(only):
    job = Job(device="cuda:0")
    job["other_ms"][0] += 10  # only this rank calls .item(), and so waits there
    job["device_forward_ms"][:, ::10] = 6
    job["device_forward_ms"][2, 150::10] = 8
    only(job, "straggler", 2, 150)


def test_a_host_that_waits_for_a_slower_gpu_is_not_blamed(only):
    """As nanoGPT on an H100 that other processes began to use: it waits in loss.item()."""
    job = Job(1, device="cuda:0")
    job["other_ms"][:, 150:] += 50
    job["device_forward_ms"][:, :150], job["device_forward_ms"][:, 150:] = 7, 23
    finding = only(job, "slowdown", 0, 150)
    assert (finding.phase, finding.cause) == (None, "compute") and "on the GPU" in finding.message


@pytest.mark.parametrize("phase", ["data", "forward", "other"])
@pytest.mark.parametrize(("ranks", "last"), [(1, None), (4, 199)])
def test_a_slowdown_names_its_phase(only, phase, ranks, last):
    job = Job(ranks)
    job[f"{phase}_ms"][:, 90 : last and last + 1] += 12
    found = only(job, "slowdown", 0 if ranks == 1 else None, 90)
    assert (found.phase, found.last_step) == (phase, last)
    assert found.at_stake_ms == pytest.approx(12, rel=0.15)


@pytest.mark.parametrize("sleeps", [False, True])
def test_other_load_is_no_slowdown_and_does_not_move_its_start(findings, sleeps):
    job = Job(2)
    job["forward_ms"][:, 100:] *= 2.6
    job["backward_ms"][:, 100:] *= 2
    job["forward_ms"][:, 130:] += 40 * sleeps
    assert [(x.kind, x.step) for x in findings(job)] == [("slowdown", 130)] * sleeps


def test_a_slowdown_of_everything_has_to_be_large_or_long(only):
    job = Job(2, steps=30_000, noise=0.03)
    job.scale((ALL, slice(1000, 1200)), 2)
    job.scale((ALL, slice(12_000, None)), 1.3)
    assert only(job, "slowdown", None, 12_000).phase is None


def test_a_job_that_always_waits_for_data(only):
    job = Job()
    job["data_ms"][:] += 40
    only(job, "data_loading", None, 0)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(("phase", "every"), [("other", 7), ("data", 20), ("forward", 45)])
def test_a_recurring_stall_among_random_ones(only, rank, phase, every):
    job = Job()
    job["backward_ms"][0] += (job.random.random(300) < 0.04) * 25
    job[f"{phase}_ms"][ALL if rank is None else rank, 100::every] += 100
    found = only(job, "recurring_stall", rank, 100)
    assert (found.phase, found.every_steps, found.last_step) == (phase, every, None)


def test_large_stalls_at_uneven_distances(only):
    job = Job()
    job["other_ms"][1, [40, 71, 95, 143, 160, 201, 246]] += 500
    only(job, "recurring_stall", 1, 40)


def test_checkpoints_are_a_finding_once_they_are_costly(only):
    job = Job()
    job["checkpoint_ms"][0, 50::50] = 20_000
    assert only(job, "recurring_stall", None, 50).phase == "checkpoint"


@pytest.mark.parametrize(("first", "read_every"), [(0, 1), (140, 1), (100, 8)])
def test_memory_growth_says_when_the_host_runs_out(only, first, read_every):
    job = Job()
    kept = np.maximum(np.arange(300) // read_every * read_every - first, 0)
    job["host_memory_bytes"][2] += 2 * MIB * kept + job.random.integers(3 * MIB, size=300) * (
        read_every == 1
    )
    found = only(job, "memory_growth", 2, first, within=max(5, read_every))
    assert found.bytes_per_step == pytest.approx(2 * MIB, rel=0.05)
    assert found.out_of_memory_step == pytest.approx(first + (16384 - 4 * 300) / 2, rel=0.05)


def test_a_late_leak_in_a_long_run_on_a_device(only):
    job = Job(2, steps=20_000, device="cuda:0", device_total_bytes=8000 * MIB)
    job["device_memory_bytes"][:] = 4000 * MIB
    job["device_memory_bytes"][1, -200:] += 10 * MIB * np.arange(200)
    found = only(job, "memory_growth", 1, 19_800)
    assert found.out_of_memory_step == pytest.approx(20_200, abs=3)


def test_memory_growth_that_ended_predicts_nothing(only):
    job = Job()
    job["host_memory_bytes"][0] += MIB * np.clip(np.arange(300) - 80, 0, 100)
    found = only(job, "memory_growth", 0, 80)
    assert (found.last_step, found.out_of_memory_step) == (180, None)


def test_recompilation_is_not_also_a_stall(only):
    job = Job()
    job["compiles"][:, 0] = job["compiles"][1, 100:180:10] = 1
    job["forward_ms"][1, 100:180:10] += 500
    job.event(1, "recompile", 100, function="forward", reason="size mismatch", seconds=0.5)
    found = only(job, "compilation", 1, 100)
    assert "in forward: size mismatch" in found.message
    assert found.lost_s == pytest.approx(4, rel=0.02)


def test_two_faults_are_two_findings(findings):
    job = Job()
    job["data_ms"][3, 60:] += 20
    job["other_ms"][:, 150::25] += 300
    found = {(each.kind, each.rank, each.step) for each in findings(job)}
    assert found == {("straggler", 3, 60), ("recurring_stall", None, 150)}


def test_missing_ranks_and_other_clocks_hide_no_straggler(findings):
    job = Job(6)
    job["forward_ms"][4, 100:] += 20
    (found,) = findings(job, without=[0, 3], clocks={4: -5000, 5: 7200})
    assert (found.kind, found.rank, found.step) == ("straggler", 4, 100)


@pytest.mark.parametrize(("late", "kind"), [([1], "straggler"), ([0, 1], "slowdown")])
def test_traces_say_what_changed_and_whether_one_rank_is_late(tmp_path, late, kind):
    job = Job(2)
    job["forward_ms"][:, 100:] += 20  # as under FSDP, where a rank also waits there
    for first, added_us in ((20, 0), (150, 20_000)):
        (tmp_path / f"traces/{first}").mkdir(parents=True)
        for rank in range(2):

            def step(gpu, own_us=added_us * (rank in late), added_us=added_us):
                gpu.op(us=10_000 + own_us)
                gpu.collective(500 + added_us - own_us)
                gpu.join()
                gpu.wait("cudaDeviceSynchronize")

            Gpu(rank).run(step, 3).save(tmp_path / (file := f"traces/{first}/rank{rank}.json"))
            trace = {"file": file, "first_step": first, "last_step": first + 2, "cost_s": 0}
            trace |= {"trigger": "slowdown", "request": None, "is_healthy": not added_us}
            job.event(rank, "trace", first + 3, **trace)
    (found,) = analyze_run(read_run(job.finish(tmp_path)), Reading())[0].findings
    assert (found.kind, found.rank, found.step) == (kind, 1 if kind == "straggler" else None, 100)
    assert found.trace.operators[0].moved_ms == pytest.approx(20, rel=0.02)
    assert "what grew most is matmuls" in found.message


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=25))
def test_the_best_interval_is_the_best_of_all(scores):
    interval, total = best_interval(np.array(scores))
    ends = range(len(scores) + 1)
    assert total == sum(scores[interval.steps]) == max(sum(scores[a:b]) for a in ends for b in ends)
