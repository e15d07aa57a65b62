"""Fits the efficiencies of the hardware profiles to published measurements, and prints them.

Kernels and links are fitted to timings of their own, and the rest to whole steps. During the fit, a
source gets a scale factor for its framework, which is then thrown away.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import published
from scipy.optimize import least_squares

from expbench.config.dims import ParallelDims
from expbench.config.schema import Job
from expbench.prediction.calibrate import read_log
from expbench.prediction.calibration import fit_positive, matmul
from expbench.prediction.kernels import Kernels
from expbench.prediction.network import Group, Network
from expbench.prediction.predictor import Predictor

# What is expected before any step is seen: a value, and the standard deviation of its logarithm.
PRIORS = {
    "sustained_efficiency": (0.9, 0.15),
    "memory_efficiency": (0.8, 0.15),
    "attention_efficiency": (0.5, 0.3),
    "tensorwise_efficiency": (0.85, 0.15),
    "rowwise_efficiency": (0.7, 0.2),
    "operator_us": (10, 0.5),
    "dispatch_us": (20, 0.7),
    "collective_us": (40, 0.5),
    "inter_node_interference": (0.2, 0.5),
    "async_tp_overlap": (0.5, 0.3),
}
BY_GENERATION = {"sustained_efficiency": 0.15, "attention_efficiency": 0.25}
GENERATIONS = {"a100_40gb": "ampere", "a100_80gb": "ampere", "h100": "hopper", "h200": "hopper"}
GENERATIONS |= {"b200": "blackwell", "mi300x": "cdna3"}
OTHER_VENDOR, OTHER_VENDORS_DEVIATION = "cdna3", 0.5  # its kernels share nothing with NVIDIA's
FRAMEWORK_DEVIATION, RUN_DEVIATION = 0.1, 0.1
OTHER_KERNELS = {"automodel": 0.5}  # DeepEP and fused LoRA make its factor far less certain
RUNS_OF_A_SOURCE = 30  # one with more runs counts as only this many independent ones
MOST_RUNS = 45  # of one source, evenly spaced, to save time
_STEP, _ITERATIONS = 0.1, 3

predictor = Predictor()


def fit_logs(errors, start: dict[str, float]) -> tuple[dict[str, float], float]:
    """The fitted values, and the mean error that is left."""
    values = fit_positive(errors, start)
    return values, float(np.abs(np.expm1(errors(values))).mean())


def fit_matmuls(gpu: str) -> tuple[dict[str, float], float]:
    """On shapes that training has: 256 or more in every dimension."""
    rows = [row for row in published.table("gemm.csv") if row["gpu"] == gpu]
    timed = [([int(row[x]) for x in "mnk"], float(row["time_us"])) for row in rows]
    matmuls = [(matmul(*shape, "bf16"), us) for shape, us in timed if min(shape) >= 256]

    def errors(values):
        kernels = Kernels(replace(published.profile(gpu), sustained_efficiency=1, **values), Job())
        return [math.log(kernels.seconds(each) * 1e6 / us) for each, us in matmuls]

    start = {"kernel_us": 3, "matmul_efficiency": 0.8, "matmul_edge": 64, "matmul_depth": 128}
    return fit_logs(errors, start)


def fit_links(timings, start: dict[str, float]) -> tuple[dict[str, float], float]:
    """Each timing is a profile, a collective, its group, its bytes and its microseconds."""

    def errors(values):
        return [
            math.log(network(profile, values).seconds(op, group, size) * 1e6 / us)
            for profile, op, group, size, us in timings
        ]

    def network(profile, values):
        return Network(replace(profile, **values), ParallelDims(), 8)

    return fit_logs(errors, start)


def fit_within_nodes(gpu: str):
    timings = [
        (published.profile(gpu), x["op"], Group(int(x["gpus"]), 1), size, float(x["time_us"]))
        for x in published.table("collectives.csv")
        if x["gpu"] == gpu and (size := int(x["bytes"])) >= 2**20
    ]
    return fit_links(timings, {"intra_node_efficiency": 0.75, "intra_node_us": 1})


def fit_between_nodes():
    """A p4d has 400 Gbit/s in all, and the H100 cluster 400 for each GPU."""
    logs = {
        "aws-a100-2x8-all_reduce.log": replace(
            published.profile("a100_40gb"), inter_node_gbit_s=400
        ),
        "xxrjun-h100-10x8.log": published.profile("h100"),
    }
    timings = [
        (profile, curve.op, Group(curve.ranks, curve.nodes), size, us)
        for name, profile in logs.items()
        for curve in read_log(published.FOLDER / "nccl-tests" / name).curves
        for size, us in zip(curve.bytes, curve.time_us, strict=True)
        if size >= 2**20 and curve.op != "send_recv"
    ]
    return fit_links(timings, {"inter_node_efficiency": 0.85, "inter_node_us": 7})


class StepFit:
    """Gauss-Newton in logarithms. Each run is linearized around the fit to all of them.

    A key is a name, or a name and the generation that it is for, or a source.
    """

    def __init__(self, runs: list[published.Run]) -> None:
        # Nothing can be learned from a GPU that was held to an unknown power.
        timed = [x for x in runs if x.step_ms and "power limited" not in x.row["note"]]
        self.runs = published.thinned(timed, MOST_RUNS)
        self._deviations = {name: deviation for name, (_, deviation) in PRIORS.items()}
        for generation in GENERATIONS.values():
            for name, deviation in BY_GENERATION.items():
                is_other = generation == OTHER_VENDOR
                self._deviations[name, generation] = (
                    OTHER_VENDORS_DEVIATION if is_other else deviation
                )
        self._sources = sorted({run.source for run in self.runs if has_factor(run)})
        self._deviations |= {x: OTHER_KERNELS.get(x, FRAMEWORK_DEVIATION) for x in self._sources}
        self._around = dict.fromkeys(self._deviations, 0.0)
        for iteration in range(_ITERATIONS):
            if iteration:
                self._around = self.solve()
            self._lines = {run: self._linear(run, self._around) for run in self.runs}

    def solve(self, left_out: str | None = None) -> dict:
        """Each key's logarithm, less that of its prior."""
        runs = [run for run in self.runs if run.source != left_out]
        counts = Counter(run.source for run in runs)
        shares = [min(1, RUNS_OF_A_SOURCE / counts[run.source]) for run in runs]
        errors, slopes = map(np.array, zip(*(self._lines[run] for run in runs), strict=True))
        around, deviations = (np.array([*x.values()]) for x in (self._around, self._deviations))

        def residuals(logs):
            of_runs = np.sqrt(shares) * _robust((errors + slopes @ (logs - around)) / RUN_DEVIATION)
            return np.concatenate((of_runs, logs / deviations))

        logs = least_squares(residuals, np.zeros(len(around))).x
        return dict(zip(self._deviations, logs.tolist(), strict=True))

    def _linear(self, run: published.Run, logs: dict) -> tuple[float, list[float]]:
        error, slopes = log_error(run, values_for(run.profile.name, logs)), slopes_at_priors(run)
        generation = GENERATIONS[run.profile.name]
        slopes = slopes | {(name, generation): slopes[name] for name in BY_GENERATION}
        if has_factor(run):
            error, slopes[run.source] = error + logs[run.source], 1.0
        return error, [slopes.get(key, 0.0) for key in logs]


def has_factor(run: published.Run) -> bool:
    """torchtitan's jobs are like ours. With one source for a GPU, all is put down to the GPU."""
    return run.source != "torchtitan" and run.profile.name not in ("b200", "mi300x")


def _robust(deviations):
    """Far from zero, the cost grows linearly and not with the square."""
    return deviations / (1 + deviations**2) ** 0.25


def values_for(hardware: str | None, logs: dict) -> dict[str, float]:
    generation = GENERATIONS.get(hardware)
    return {
        name: prior * math.exp(logs[name] + logs.get((name, generation), 0.0))
        for name, (prior, _) in PRIORS.items()
    }


def with_values(profile, values: dict[str, float]):
    """Nothing here tells interference within a node from that between nodes."""
    return replace(profile, intra_node_interference=values["inter_node_interference"], **values)


def log_error(run: published.Run, values: dict[str, float]) -> float:
    return math.log(predictor.step_ms(run.job, with_values(run.profile, values)) / run.step_ms)


@cache
def slopes_at_priors(run: published.Run) -> dict[str, float]:
    priors = {name: prior for name, (prior, _) in PRIORS.items()}
    base, slopes = log_error(run, priors), dict.fromkeys(priors, 0.0)
    for name in (name for name in priors if _matters(name, run)):
        raised = priors | {name: priors[name] * math.exp(_STEP)}
        slopes[name] = (log_error(run, raised) - base) / _STEP
    return slopes


def _matters(name: str, run: published.Run) -> bool:
    if name in ("tensorwise_efficiency", "rowwise_efficiency"):
        return run.job.train.precision == "float8"
    return run.job.parallelism.async_tp or name != "async_tp_overlap"


def show(title: str, values: dict[str, float], error: float | None = None) -> None:
    left = "" if error is None else f" (mean error {error:.1%})"
    print(f"{title}{left}:", ", ".join(f"{name}: {value:.3g}" for name, value in values.items()))


def main() -> None:
    """The steps are fitted with the profiles' kernels and links: update those, and run it again."""
    for gpu in ("a100_80gb", "h100"):
        show(f"Matmuls on {gpu}", *fit_matmuls(gpu))
    for gpu in ("a100_40gb", "a100_80gb", "h100"):
        show(f"Links within a node of {gpu}", *fit_within_nodes(gpu))
    show("Links between nodes", *fit_between_nodes())
    logs = StepFit(published.runs(published.rows())).solve()
    show("Any GPU", values_for(None, logs))
    for hardware in GENERATIONS:
        show(hardware, {name: values_for(hardware, logs)[name] for name in BY_GENERATION})


if __name__ == "__main__":
    main()
