"""From rank records to a result, on records whose right answer is known."""

import msgspec
import pytest
from conftest import warnings_with

from expbench.analysis.summary import summarize
from expbench.results.samples import MemoryRecord, RankRecord, TrafficRecord
from expbench.results.schema import ModelFacts, Result


def record(step_ms, rank=0, loss=1.0, peak=None, skipped=0):
    return RankRecord(
        rank=rank,
        pid=rank,
        started_at=0.0,
        step_ms=step_ms,
        device_ms=None,
        phases_ms={"forward": [time / 4 for time in step_ms]},
        losses=[loss] * len(step_ms),
        log_every=1,
        skipped_updates=skipped,
        model=ModelFacts(flops_per_step=10**9, tokens_per_sample=10),
        memory=MemoryRecord(1, 1, peak),
        compile=None,
        bucket_bytes=None,
        traffic=TrafficRecord(),
    )


@pytest.fixture
def summary(resolved):
    def of(launches, *overrides):
        job = resolved("train.batch_size=4", *overrides)
        base = Result(status="ok", name="0", overrides={}, config=msgspec.to_builtins(job))
        return summarize(base, job, launches)

    return of


def test_a_step_takes_as_long_as_its_slowest_rank(summary):
    ranks = [record([10, 20, 20], 0, loss=1, peak=5), record([20, 10, 40], 1, loss=3, peak=7)]
    result = summary([ranks], "cluster.peak_tflops=0.2")
    assert result.launches[0].step_ms == [20, 20, 40]
    assert result.launches[0].losses == [2, 2, 2]
    assert (result.phases_ms.forward, result.phases_ms.backward) == (5, None)
    assert (result.throughput.samples_per_s, result.throughput.tokens_per_s) == (400, 4000)
    assert result.throughput.mfu == pytest.approx(2e9 * 50 / (2 * 0.2e12))
    assert (result.memory.peak_bytes, result.memory.per_rank_peak_bytes) == (7, [5, 7])


def test_what_was_not_measured_is_null(summary):
    result = summary([[record([10.0])]])
    assert result.throughput.mfu is None and result.device_ms is None
    assert result.memory.peak_bytes is None and result.memory.per_rank_peak_bytes is None
    assert result.compile.cold_s is None and result.step_ms.std is None


@pytest.mark.parametrize(
    ("launches", "words"),
    [
        ([[10] * 20, [10.1] * 20, [9.9] * 20], None),
        ([[10] * 20, [13] * 20, [9] * 20], "interval across launches"),
        ([[8, 12] * 10], "middle half"),
        ([[12] * 7 + [10] * 14], "faster while being timed"),
        ([[10] * 14 + [12] * 7], "slower while being timed"),
    ],
)
def test_noise_and_drift_are_warned_of(summary, launches, words):
    result = summary([[record(steps)] for steps in launches])
    assert result.warnings == (warnings_with(result, words) if words else [])
    assert len(result.warnings) == bool(words)


def test_skipped_updates_and_an_impossible_mfu_are_warned_of(summary):
    result = summary([[record([10, 10], skipped=1)]], "cluster.peak_tflops=0.001")
    assert warnings_with(result, "skipped the optimizer") and warnings_with(result, "above 100%")
