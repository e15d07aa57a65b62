"""What there is to say about one job, beyond its row in a table."""

from collections.abc import Iterator

from expbench.report.units import counted, figure, percent, size
from expbench.report.wording import describe_verification
from expbench.results.schema import Result

COLLECTIVE_FIGURES = ("size", "time µs", "algbw GB/s", "busbw GB/s", "wrong")


def collective_rows(result: Result) -> Iterator[list[str]]:
    for row in result.collectives:
        rates = map(figure, (row.time_us, row.algbw_gb_s, row.busbw_gb_s))
        yield [row.op, size(row.bytes), *rates, str(row.wrong)]


def fit_lines(result: Result) -> Iterator[str]:
    for fit in result.collective_fits:
        rate = f", then {figure(fit.busbw_gb_s)} GB/s of busbw" if fit.busbw_gb_s else ""
        yield f"{fit.op}: {figure(fit.latency_us)} µs of latency{rate}"


def detail_lines(result: Result) -> Iterator[str]:
    if not result.launches:
        return
    model, built = result.model, result.compile
    flops = f", {figure(model.flops_per_step / 1e9)} GFLOP a step" if model.flops_per_step else ""
    shapes = ", ".join(" x ".join(map(str, shape)) for shape in model.input_shapes or ())
    yield f"Model: {model.parameters:,} parameters{flops}; inputs {shapes}"
    phases = {name: ms for name, ms in vars(result.phases_ms).items() if ms is not None}
    yield "Phases: " + ", ".join(f"{name} {figure(ms)} ms" for name, ms in phases.items())
    steps = counted(len(result.launches[0].step_ms), "timed step")
    yield f"Measured: {counted(len(result.launches), 'launch')} of {steps}"
    if (traffic := result.communication).predicted_tx_bytes:
        seen = f" and sent {size(sent)}" if (sent := traffic.observed_tx_bytes) else ""
        yield f"Network: in a step, a node should send {size(traffic.predicted_tx_bytes)}{seen}"
    if categories := result.memory.peak_by_category:
        parts = (f"{name.replace('_', ' ')} {size(count)}" for name, count in categories.items())
        yield f"Memory at its peak: {', '.join(parts)}"
    if plan := result.pipeline:
        yield (
            f"Pipeline: cut before {', '.join(plan.cuts)}; stages take "
            f"{', '.join(map(figure, plan.stage_ms))} ms a microbatch; bubble "
            f"{percent(plan.predicted_bubble)} predicted, "
            f"{percent(plan.measured_bubble)} measured"
        )
    if result.verification:
        yield f"Verification: {describe_verification(result)}"
    if built.graphs is not None:
        warm = f", warm {figure(built.warm_s)} s" if built.warm_s is not None else ""
        yield (
            f"Compile: cold {figure(built.cold_s)} s{warm}; {counted(built.graphs, 'graph')}, "
            f"{counted(built.graph_breaks or 0, 'graph break')}, "
            f"{counted(built.recompiles or 0, 'recompile')}"
        )
