"""The metrics table. The terminal, report.html, summary.csv, TensorBoard and W&B all read it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from expbench.results.schema import Result
from expbench.results.units import figure, percent, size

VERDICTS = {True: "passed", False: "failed", None: "lossy"}

# How a value of each unit is written in a table.
_FORMATS: dict[str, Callable[[Any], str]] = {
    "bytes": size,
    "share": percent,
    "±share": "±{:.1%}".format,
    "count": str,
    "text": str,
}


class Column(NamedTuple):
    """A metric's place in the table of the terminal and of report.html."""

    position: int
    heading: str
    is_relevant: Callable[[Result], bool] = lambda result: True


@dataclass(frozen=True)
class Metric:
    name: str  # its column in summary.csv
    unit: str
    source: str | Callable[[Result], Any] = ""  # a dotted path in Result; by default, the name
    column: Column | None = None
    tag: str | None = None  # its scalar in TensorBoard and W&B
    in_csv: bool = True

    def value(self, result: Result) -> Any:
        """The metric's value in this result, or None if it was not measured."""
        if callable(self.source):
            return self.source(result)
        value: Any = result
        for attribute in (self.source or self.name).split("."):
            value = None if value is None else getattr(value, attribute)
        return value

    def cell(self, result: Result) -> str:
        if not (self.column and self.column.is_relevant(result)):
            return ""
        value = self.value(result)
        return "" if value is None else _FORMATS.get(self.unit, figure)(value)


def _ci95_bound(index: int) -> Callable[[Result], float | None]:
    return lambda r: r.step_ms.ci95[index] if r.step_ms and r.step_ms.ci95 else None


def _traced_ms(part: str) -> Callable[[Result], float | None]:
    """A getter for the mean time of `part` over the traced steps of all ranks."""

    def mean(result: Result) -> float | None:
        ranks = result.diagnosis.ranks if result.diagnosis else []
        times = [getattr(step, f"{part}_us") for rank in ranks for step in rank.steps]
        return fmean(times) / 1000 if times else None

    return mean


def _measures_the_network(result: Result) -> bool:
    has_several_nodes = result.environment is not None and len(result.environment.nodes) > 1
    return has_several_nodes or result.job.model.name == "gradient_stack"


def _uses_dtype_peak(result: Result) -> bool:
    return result.throughput.mfu is not None and not result.job.cluster.peak_tflops


def _is_padded(result: Result) -> bool:
    return bool(result.throughput.padding_share)


def _is_adaptive(result: Result) -> bool:
    return result.launches_done > 0 and result.job.is_adaptive


def _group(prefix: str, unit: str, names: str) -> list[Metric]:
    return [Metric(f"{prefix}.{name}", unit) for name in names.split()]


def _throughput(name: str, unit: str, column: Column | None = None, tagged: bool = False) -> Metric:
    return Metric(name, unit, f"throughput.{name}", column, f"summary/{name}" if tagged else None)


def _rate_column(unit: str, position: int) -> Metric:
    """The rate at the mean step, so that a row agrees with its own step time and its rank."""

    def rate(result: Result) -> float | None:
        if result.step_ms and (per_step := getattr(result.throughput, f"{unit}_per_step")):
            return 1000 * per_step / result.step_ms.mean
        return getattr(result.throughput, f"{unit}_per_s")

    return Metric(f"{unit}/s", f"{unit}/s", rate, Column(position, f"{unit}/s"), in_csv=False)


# In the order of summary.csv.
METRICS = (
    _throughput("samples_per_s", "samples/s", tagged=True),
    _throughput("tokens_per_s", "tokens/s", tagged=True),
    _rate_column("samples", 2),
    _rate_column("tokens", 3),
    _throughput("mfu", "share", Column(7, "MFU"), tagged=True),
    _throughput("peak_tflops", "TFLOP/s"),
    Metric("step_ms.median", "ms", tag="summary/step_ms"),
    Metric("step_ms.mean", "ms", column=Column(4, "step ms")),
    *_group("step_ms", "ms", "std min p90 p99"),
    Metric("step_ms.ci95_low", "ms", _ci95_bound(0)),
    Metric("step_ms.ci95_high", "ms", _ci95_bound(1)),
    Metric("step_ms.relative_error", "±share", column=Column(5, "95% CI"), in_csv=False),
    Metric("launches", "count", "launches_done", Column(16, "launches", _is_adaptive)),
    *_group("phases_ms", "ms", "zero_grad forward backward waiting optimizer"),
    Metric(
        "memory.peak_bytes",
        "bytes",
        column=Column(9, "peak memory"),
        tag="summary/peak_memory_bytes",
    ),
    Metric("parameters", "count", "model.parameters"),
    Metric("compile.cold_s", "s", column=Column(15, "compile s"), tag="summary/compile_cold_s"),
    Metric("compile.warm_s", "s"),
    *_group("compile", "count", "graphs graph_breaks recompiles"),
    *_group("communication", "bytes", "bucket_bytes gradient_bytes"),
    Metric(
        "communication.effective_gbit_s",
        "Gbit/s",
        column=Column(11, "gradient Gbit/s", _measures_the_network),
    ),
    *_group("communication", "bytes", "predicted_tx_bytes observed_tx_bytes observed_rx_bytes"),
    _throughput("mfu_causal", "share", tagged=True),
    _throughput("hfu", "share", tagged=True),
    Metric("slow_step.every", "steps"),
    Metric("phases_ms.data", "ms", column=Column(6, "data ms"), tag="summary/data_ms"),
    Metric("phases_ms.other", "ms"),
    _throughput("samples_per_step", "count"),
    Metric("verified", "text", "verification.passed"),
    Metric(
        "verdict",
        "text",
        lambda result: result.verification and VERDICTS[result.verification.passed],
        Column(14, "verify"),
        in_csv=False,
    ),
    Metric(
        "global_batch_size",
        "count",
        lambda result: (samples := result.throughput.samples_per_step) and round(samples),
        Column(1, "global batch"),
        in_csv=False,
    ),
    Metric("pipeline.measured_bubble", "share", column=Column(12, "bubble"), in_csv=False),
    _throughput("peak_of", "text", Column(8, "peak of", _uses_dtype_peak)),
    Metric("active_parameters", "count", "model.active_parameters"),
    Metric("trained_parameters", "count", "model.trained_parameters"),
    Metric("experts.imbalance", "ratio", column=Column(13, "expert imbalance")),
    Metric("experts.rank_imbalance", "ratio"),
    Metric("energy.joules_per_step", "J", tag="summary/joules_per_step"),
    Metric(
        "energy.tokens_per_joule",
        "tokens/J",
        column=Column(10, "tokens/J"),
        tag="summary/tokens_per_joule",
    ),
    Metric("energy.clock_mhz", "MHz"),
    _throughput("tokens_per_step", "count"),
    _throughput("padding_share", "share", Column(17, "padding", _is_padded)),
    *(
        Metric(f"trace.{part}_ms", "ms", _traced_ms(part), tag=f"trace/{part}_ms", in_csv=False)
        for part in ("compute", "exposed_comm", "idle")
    ),
)


def table_columns(results: Sequence[Result]) -> dict[str, Metric]:
    """The metrics that at least one of these results has a value for, keyed by heading."""
    shown = {m.column: m for m in METRICS if m.column and any(map(m.cell, results))}
    return {column.heading: shown[column] for column in sorted(shown)}


def summary_scalars(result: Result) -> dict[str, float]:
    return _measured({metric.tag: metric.value(result) for metric in METRICS if metric.tag})


def step_scalars(result: Result) -> Iterator[dict[str, float]]:
    """The scalars of each timed step, one launch after another."""
    for launch in result.launches:
        samples, timed = result.throughput.samples_per_step, launch.losses[-len(launch.step_ms) :]
        losses = [math.nan if loss is None else loss for loss in timed]
        for index, step_ms in enumerate(launch.step_ms):
            yield _measured(
                {
                    "step/time_ms": step_ms,
                    "step/device_time_ms": launch.device_ms[index] if launch.device_ms else None,
                    "step/loss": losses[index] if len(losses) == len(launch.step_ms) else None,
                    "step/samples_per_s": samples and samples * 1000 / step_ms,
                    "step/peak_memory_bytes": result.memory.peak_bytes,
                }
            )


def _measured(scalars: dict[str, float | None]) -> dict[str, float]:
    return {tag: value for tag, value in scalars.items() if value is not None}
