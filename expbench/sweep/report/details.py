"""Details of one job that its table row does not show."""

from collections.abc import Iterator

from expbench.report.document import Table
from expbench.results.schema import Result
from expbench.results.units import counted, figure, percent, size
from expbench.sweep.report.wording import describe_verification


def collectives_table(result: Result, heading: str) -> Table:
    rows = []
    for row in result.collectives:
        rates = map(figure, (row.time_us, row.algbw_gb_s, row.busbw_gb_s))
        rows.append([row.op, size(row.bytes), *rates, str(row.wrong)])
    columns = ["size", "time µs", "algbw GB/s", "busbw GB/s", "wrong"]
    return Table("bandwidths", [heading], columns, rows)


def fit_lines(result: Result) -> Iterator[str]:
    for fit in result.collective_fits:
        rate = f", then {figure(fit.busbw_gb_s)} GB/s of busbw" if fit.busbw_gb_s else ""
        yield f"{fit.op}: {figure(fit.latency_us)} µs of latency{rate}"


def detail_lines(result: Result) -> Iterator[str]:
    if not result.launches:
        return
    model, compiled = result.model, result.compile
    flops = f", {figure(model.flops_per_step / 1e9)} GFLOP per step" if model.flops_per_step else ""
    shapes = ", ".join(" x ".join(map(str, shape)) for shape in model.input_shapes or () if shape)
    count = "an unknown number of" if model.parameters is None else f"{model.parameters:,}"
    active = f" ({model.active_parameters:,} active)" if model.active_parameters else ""
    trained = f" ({model.trained_parameters:,} trained)" if model.trained_parameters else ""
    inputs = f"; inputs {shapes}" if shapes else ""
    yield f"Model: {count} parameters{active}{trained}{flops}{inputs}"
    phases = {name: ms for name, ms in vars(result.phases_ms).items() if ms is not None}
    if len(phases) > 1:
        yield "Phases: " + ", ".join(f"{name} {figure(ms)} ms" for name, ms in phases.items())
    steps = counted(len(result.launches[0].step_ms), "timed step")
    median = f"; the median step takes {figure(result.step_ms.median)} ms" if result.step_ms else ""
    yield f"Measured: {counted(len(result.launches), 'launch')} of {steps}{median}"
    if (rates := result.throughput).mfu is not None:
        others = {
            "with causal attention counted as half": rates.mfu_causal,
            "with recomputation": rates.hfu,
        }
        parts = (f"; {percent(x)} {how}" for how, x in others.items() if x not in (None, rates.mfu))
        peak = f"{figure(rates.peak_tflops)} TFLOP/s in {model.compute_dtype}"
        yield f"MFU: {percent(rates.mfu)} of {peak}{''.join(parts)}"
    if (traffic := result.communication).predicted_tx_bytes:
        observed = f" and sent {size(sent)}" if (sent := traffic.observed_tx_bytes) else ""
        yield f"Network: in a step, a node should send {size(traffic.predicted_tx_bytes)}{observed}"
    if experts := result.experts:
        ranks = f", and its busiest rank {figure(x)}" if (x := experts.rank_imbalance) else ""
        yield (
            f"Experts: a layer's busiest expert gets {figure(experts.imbalance)} times the mean "
            f"number of tokens{ranks}; {experts.idle_share:.0%} of the experts get none"
        )
    if (energy := result.energy).joules_per_step:
        clock = f", at {figure(energy.clock_mhz)} MHz" if energy.clock_mhz else ""
        source = str(energy.source).upper()
        yield f"Energy: {figure(energy.joules_per_step)} J per step by {source}{clock}"
    if categories := result.memory.peak_by_category:
        parts = (f"{name.replace('_', ' ')} {size(count)}" for name, count in categories.items())
        yield f"Memory at its peak: {', '.join(parts)}"
    if plan := result.pipeline:
        yield (
            f"Pipeline: cut before {', '.join(plan.cuts)}; stages take "
            f"{', '.join(map(figure, plan.stage_ms))} ms per microbatch; bubble "
            f"{percent(plan.predicted_bubble)} predicted, "
            f"{percent(plan.measured_bubble)} measured"
        )
    for state, title in (("applied", "Changed"), ("already", "The script already has")):
        if overrides := [each.override for each in result.changes if each.state == state]:
            yield f"{title}: {' '.join(overrides)}"
    if result.verification:
        yield f"Verification: {describe_verification(result)}"
    if compiled.graphs is not None:
        times = {"cold": compiled.cold_s, "warm": compiled.warm_s}
        taken = ", ".join(f"{name} {figure(s)} s" for name, s in times.items() if s is not None)
        yield (
            f"Compile: {taken or 'with a shared cache'}; "
            f"{counted(compiled.graphs, 'graph')}, "
            f"{counted(compiled.graph_breaks or 0, 'graph break')}, "
            f"{counted(compiled.recompiles or 0, 'recompile')}"
        )
