import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from expbench.analysis.peaks import peak_tflops
from expbench.analysis.statistics import interval95, summarize_times, t_critical

times = st.lists(st.floats(0.01, 1e5), min_size=2, max_size=30)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 10, 29, 100, 999])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_t_matches_scipy(confidence, freedom):
    assert t_critical(confidence, freedom) == pytest.approx(
        stats.t.ppf((1 + confidence) / 2, freedom), rel=1e-8
    )


@given(st.lists(times, min_size=2, max_size=6))
def test_a_summary_matches_numpy_and_scipy(launches):
    timing, steps = summarize_times(launches), np.concatenate(launches)
    medians = [np.median(launch) for launch in launches]
    reach = stats.t.ppf(0.975, len(medians) - 1) * np.std(medians, ddof=1) / len(medians) ** 0.5
    expected = [
        *(np.median(medians), steps.mean(), steps.std(ddof=1), steps.min()),
        *np.percentile(steps, [90, 99]),
        *(max(0, np.mean(medians) - reach), np.mean(medians) + reach),
    ]
    found = [timing.median, timing.mean, timing.std, timing.min, timing.p90, timing.p99]
    assert [*found, *timing.ci95] == pytest.approx(expected, abs=1e-6)


def test_one_launch_has_no_interval_however_many_steps():
    assert summarize_times([[1.0, 2.0] * 500]).ci95 is None


def test_the_interval_covers_the_truth_95_times_in_100():
    draw = random.Random(0).gauss
    intervals = [interval95([draw(100, 5) for _ in range(3)]) for _ in range(2000)]
    assert 0.935 < np.mean([low <= 100 <= high for low, high in intervals]) < 0.965


@pytest.mark.parametrize(
    ("device", "dtype", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA A100 80GB PCIe", "tf32", 156),
        ("NVIDIA H100 80GB HBM3", "fp16", 989),
        ("NVIDIA H100 80GB HBM3", "fp32", 67),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H200", "bf16", 989),
        ("AMD Instinct MI300X", "bf16", 1300),
        ("NVIDIA H200 NVL", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA H200", "torch.float64", None),
        ("AMD EPYC", "fp32", None),
    ],
)
def test_peaks_are_known_or_null(device, dtype, peak):
    assert peak_tflops(device, dtype) == peak
