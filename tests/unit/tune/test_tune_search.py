"""The search of `expbench tune`, on made-up costs whose best is found by trying all."""

import math
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expbench.results.prediction import Prediction, Traits
from expbench.sweep.batch_search import Attempt, largest_batch
from expbench.system.machine import Hardware
from expbench.tune.files import Candidate, Trial
from expbench.tune.launch_costs import LaunchCosts
from expbench.tune.launch_times import LaunchTimes, Observation
from expbench.tune.outcome import Tuning
from expbench.tune.prediction_order import PredictionOrder
from expbench.tune.regression import Settings
from expbench.tune.search import Search
from expbench.tune.space import KEYS, meshes, variants
from support.paths import STORED

GRID = [
    {"strategy": strategy, "microbatches": str(count), "recompute": recompute}
    for strategy, count, recompute in product(("ddp", "fsdp", "pp"), (1, 2, 4, 8), ("off", "all"))
]


@given(
    unit=st.integers(1, 8),
    fixed=st.integers(0, 10**6),
    slope=st.integers(1, 10**5),
    power=st.sampled_from([1, 2]),
    most=st.integers(0, 250),
    crashes=st.booleans(),
)
def test_the_largest_batch_is_exact_in_few_attempts(unit, fixed, slope, power, most, crashes):
    def peak(size):
        return fixed + slope * size**power

    def attempt(size):
        tried.append(size)
        if crashes:  # well below the limit
            return Attempt(peak(size) if size <= most * unit else None, 1e15)
        return Attempt(peak(size), peak(most * unit))

    tried = []
    assert largest_batch(unit, attempt) == most * unit
    assert len(tried) == len(set(tried)) <= 20


def test_a_pair_that_took_turns_outweighs_two_lucky_launches():
    def faster(pair):
        seen = [Observation(0, 100), Observation(1, 110)] * 2
        times = LaunchTimes([*seen, Observation(0, 130, pair), Observation(1, 122, pair)])
        return min(times.by_candidate, key=times.by_candidate.get)

    assert (faster(None), faster("a round")) == (0, 1)


def test_one_launch_of_each_leaves_a_small_lead_in_doubt_and_rounds_in_turns_settle_it():
    def lead_in_deviations(*rounds):
        seen = [Observation(n, ms, name) for name in rounds for n, ms in enumerate((100, 105))]
        times = LaunchTimes(seen)
        return math.log(times.by_candidate[1] / times.by_candidate[0]) / times.deviation(0, 1)

    assert lead_in_deviations(None) < 1 and lead_in_deviations(None, "first", "second") > 3


def test_a_missing_prediction_is_inferred_from_those_that_differ_in_one_setting():
    def peak(each):
        return 800 / int(each["microbatches"]) * (0.3 if each["recompute"] == "all" else 1)

    settings = Settings(GRID)
    near = settings.changes_from(0) <= 1
    known = [peak(x) if is_near else None for x, is_near in zip(GRID, near, strict=True)]
    assert near.sum() == 7
    assert settings.completed(known) == pytest.approx(list(map(peak, GRID)), rel=0.01)


def test_predicting_best_first_finds_the_best_that_fits_early_and_skips_none(resolved):
    keys = "parallelism", "train.microbatches", "parallelism.checkpointing"
    grid = list(product(("ddp", "fsdp"), ("1", "2", "4", "8"), ("off", "all")))
    settings = [dict(zip(keys, each, strict=True)) for each in grid]
    candidates = [Candidate(each, "", settings=each) for each in settings]
    jobs = [resolved("train.batch_size=8", *map("=".join, each.items())) for each in settings]
    order, visited = PredictionOrder(candidates, jobs, limit=30), []
    for stage in (order.first, order.rest):
        for index in stage():
            strategy, count, recompute = grid[index]
            peak = (40 if strategy == "ddp" else 5) + (20 if recompute == "all" else 80) / int(
                count
            )
            speed = 100 / (10 + int(count) + 5 * (recompute == "all"))
            candidates[index].prediction = Prediction(
                overrides={}, status="ok", hardware="", peak_bytes=peak, samples_per_s=speed
            )
            visited.append(index)
        if stage == order.first:
            assert grid.index(("fsdp", "4", "off")) in visited and len(visited) <= 12
    assert sorted(visited) == list(range(len(grid)))


def test_the_automatic_space_has_every_kind_of_setting_and_only_known_keys(resolved):
    shape = "world_size=8", "train.global_batch_size=64"
    traits = Traits(blocks=8, reads_tokens=True, has_indexed_dataset=True)
    machine, varied = Hardware(cores=8, cpus=16), set()
    found = list(meshes(resolved(*shape, hardware=machine), traits, ()))
    assert len(found) == 6 * 3 + 4  # splits of 8 with several replicas, and with one
    for mesh in found:
        assert 8 % math.prod(int(mesh.get(f"parallelism.{x}", 1)) for x in ("tp", "pp")) == 0
    for mesh in (found[0], found[2], {"parallelism": "pp"}, {"parallelism": "tp"}):
        job = resolved("world_size=2", shape[1], *map("=".join, mesh.items()))
        varied.update(*variants(job, traits, (), chunks_loss=True))
        assert not any("compiler" in each for each in variants(job, traits, ["compiler"]))
    axes = {f"parallelism.{name}" for name in ("tp", "pp", "cp", "ep", "replicate")}
    assert varied == {*KEYS, "compiler"} - axes


def test_a_relaunch_costs_neither_a_runners_start_nor_as_little_as_one_cut_short(resolved):
    job = resolved("train.warmup=2")
    launches, step_ms = [SimpleNamespace(step_ms=[100] * 3)] * 2, SimpleNamespace(mean=100)
    result = SimpleNamespace(job=job, launches=launches, step_ms=step_ms)
    costs = LaunchCosts([Trial("0", 0, seconds=[1.7, 11.0, 0.6])], {"0": result})
    assert costs.again_s(0, job) == pytest.approx(1.2)


def test_a_trial_that_is_stopped_at_once_does_not_look_fast():
    tuning = Tuning.read(STORED / "tune")
    first, second = tuning.state.trials[:2]
    results = tuning.results | {"1": replace(tuning.results["1"], launches=[])}

    def step_s(*later):
        jobs = [tuning.space.job(0), tuning.space.job(1)]
        return Search(tuning.space, jobs, [first, *later], results).step_s(1)

    assert step_s(replace(second, seconds=[0.001], failure="cancelled")) == step_s()
    assert step_s(replace(second, seconds=[60], failure="cancelled")) > 10 * step_s()
