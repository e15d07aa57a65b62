"""The document of a diagnosis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

from expbench.diagnose.charts import describe_inputs, diagnosis_charts, shown_rank
from expbench.diagnose.kernel_names import readable
from expbench.report.document import Answer, Charts, Document, Lines, Table
from expbench.results.diagnosis import (
    PARTS,
    Breakdown,
    Diagnosis,
    ModuleUse,
    Operator,
    RankBreakdown,
    Straggler,
    describe_ranks,
)
from expbench.results.units import counted, figure, percent, size

_MAX_STEP_ROWS, _MAX_RANK_COLUMNS = 24, 4
_LISTED_SHARE = 0.02  # of its compute, for a module or a shape to be listed in the terminal
_TIMES = ("span", "compute", "comm", "exposed_comm", "copy", "idle")


def diagnosis_document(diagnosis: Diagnosis, title: str = "") -> Document:
    return Document(
        body=[Charts(partial(diagnosis_charts, diagnosis)), *diagnosis_tables(diagnosis)],
        summary=[Answer(list(summary_lines(diagnosis))), Lines(_verdict(diagnosis), "finding")],
        warnings=diagnosis.warnings,
        title=title,
        subtitle=counted(len(diagnosis.ranks), f"{diagnosis.ranks[0].device} rank"),
    )


def summary_lines(diagnosis: Diagnosis) -> Iterator[str]:
    if summary := diagnosis.summary:
        yield summary.message
        path = summary.critical_path
        total = sum(path.ms_by_rank.values()) or 1
        where = {
            "the host": path.host_ms,
            "compute": path.compute_ms,
            "communication": path.communication_ms,
        }
        shares = ", ".join(
            f"{name} {ms / total:.0%}" for name, ms in where.items() if ms >= total / 200
        )
        if len(path.ms_by_rank) > 1:
            rank = max(path.ms_by_rank, key=path.ms_by_rank.__getitem__)
            shares += f"; {path.ms_by_rank[rank] / total:.0%} of it is on rank {rank}"
        whose = "A usual step's" if diagnosis.slow_step else "Its"
        yield f"{whose} critical path: {shares}."
        if summary.parts_ms["exposed_communication"] and summary.parts_ms["waiting_for_rank"]:
            yield "Exposed communication is exposed transfers plus waiting for another rank."
    if len(diagnosis.ranks) > 1:
        straggler = "none" if diagnosis.straggler is None else f"rank {diagnosis.straggler}"
        yield f"Straggler: {'; '.join(map(_straggler, diagnosis.stragglers)) or straggler}"


def _straggler(straggler: Straggler) -> str:
    if straggler.cause == "varying_rank":
        return "a different rank from step to step"
    ranks = describe_ranks(straggler.ranks)
    return f"the stage of {ranks}" if straggler.cause == "heavy_stage" else ranks


def finding_lines(diagnosis: Diagnosis) -> Iterator[str]:
    for finding in diagnosis.findings:
        saving = f"{figure(finding.at_stake_ms)} ms a step"
        if diagnosis.step_ms:
            saving += f" ({finding.at_stake_ms / diagnosis.step_ms:.0%})"
        yield f"Expected saving: {saving}. {finding.message}"


def _verdict(diagnosis: Diagnosis) -> list[str]:
    """The findings, or else where to look."""
    if diagnosis.findings or not diagnosis.summary:
        return list(finding_lines(diagnosis))
    parts, rank = diagnosis.summary.parts_ms, shown_rank(diagnosis)
    largest = PARTS[max(parts, key=parts.__getitem__)]
    line = "Nothing was found to try."
    if diagnosis.summary.fp32_matmul_share:
        line = "Nothing was found besides the fp32 matmuls."
    line += f" The largest part is {largest}"
    if rank.top_modules:
        line += f", and the module that computes longest is {rank.top_modules[0].name}"
    return [f"{line}."]


def diagnosis_tables(diagnosis: Diagnosis) -> Iterator[Table]:
    rank = shown_rank(diagnosis)
    least_us = _LISTED_SHARE * sum(step.compute_us for step in rank.steps)
    tables = (
        _breakdown(diagnosis.ranks),
        _parts(diagnosis),
        _operators(rank.top_operators, len(rank.steps), "top_operators", f"of rank {rank.rank}"),
        _modules(rank, least_us),
        _roofline(rank, least_us),
        _collectives(rank),
        *_slow_step(diagnosis),
    )
    return (table for table in tables if table.rows)


def _breakdown(ranks: list[RankBreakdown]) -> Table:
    shows_steps = sum(len(rank.steps) for rank in ranks) <= _MAX_STEP_ROWS
    rows = []
    for rank in ranks:
        rows.append([str(rank.rank), "mean", *_cells(rank.steps)])
        if shows_steps:
            rows += [["", step.step.rpartition("#")[2], *_cells([step])] for step in rank.steps]
    headings = [f"{name.replace('_', ' ')} ms" for name in _TIMES]
    return Table("breakdown", ["rank", "step"], [*headings, "overlap"], rows)


def _cells(steps: Sequence[Breakdown]) -> list[str]:
    ms = {name: fmean(getattr(step, f"{name}_us") for step in steps) / 1000 for name in _TIMES}
    overlap = percent(1 - ms["exposed_comm"] / ms["comm"]) if ms["comm"] else ""
    return [*map(figure, ms.values()), overlap]


def _calls(count: int, steps: int) -> str:
    return figure(count / steps) if count % steps else f"{count // steps:,}"


def _parts(diagnosis: Diagnosis) -> Table:
    if not (summary := diagnosis.summary):
        return Table("summary", [], [], [])
    ranks = [rank for rank in diagnosis.ranks if rank.parts_ms]
    ranks = ranks if 1 < len(ranks) <= _MAX_RANK_COLUMNS else []
    rows = [
        [
            PARTS[part],
            percent(ms / summary.step_ms),
            figure(ms),
            *(figure(x.parts_ms[part]) for x in ranks),
        ]
        for part, ms in sorted(summary.parts_ms.items(), key=lambda item: -item[1])
        if ms > summary.step_ms / 2000
    ]
    if (ms := summary.unclassified_ms or 0) > summary.step_ms / 2000:
        below = 1 + [row[0] for row in rows].index(PARTS["other_kernels"])
        cells = [percent(ms / summary.step_ms), figure(ms), *("" for _ in ranks)]
        rows.insert(below, ["  of which unclassified", *cells])
    cycles = max(len(rank.files) for rank in diagnosis.ranks)
    heading = f"the mean of {counted(summary.steps, 'step')}"
    if cycles > 1:
        heading += f" in {cycles} traces"
    return Table("summary", [heading], ["share", "ms", *(f"rank {x.rank}" for x in ranks)], rows)


def _slow_step(diagnosis: Diagnosis) -> Iterator[Table]:
    if not ((slow := diagnosis.slow_step) and (usual := diagnosis.summary)):
        return
    times = {part: (ms, usual.parts_ms[part]) for part, ms in slow.summary.parts_ms.items()}
    rows = [
        [PARTS[part], figure(ms), figure(usual_ms)]
        for part, (ms, usual_ms) in sorted(times.items(), key=lambda item: -item[1][0])
        if ms > slow.summary.step_ms / 2000
    ]
    yield Table("slow_step", ["the slow step that recurs"], ["ms", "ms in a usual step"], rows)
    whose = f"of rank {slow.rank} in the slow step"
    yield _operators(slow.top_operators, slow.summary.steps, "slow_step_operators", whose)


def _operators(operators: list[Operator], steps: int, name: str, whose: str) -> Table:
    has_launchers = any(each.operator for each in operators)
    rows = []
    for each in operators:
        launcher = [each.operator or ""] if has_launchers else []
        time_ms = figure(each.time_us / 1000 / steps)
        rows.append([readable(each.name), *launcher, _calls(each.count, steps), time_ms])
    heading = f"top operators {whose}"
    headings = [heading, "launched by"] if has_launchers else [heading]
    return Table(name, headings, ["calls", "ms per step"], rows, name_column=heading)


def _modules(rank: RankBreakdown, least_us: float) -> Table:
    children = defaultdict(list)
    for module in sorted(rank.top_modules, key=lambda module: -module.time_us):
        children[module.parent].append(module)

    def tree(parent: str | None, depth: int) -> Iterator[tuple[int, ModuleUse]]:
        for module in children.pop(parent, ()):
            if module.time_us > 0:
                yield from ((depth, module), *tree(module.name, depth + 1))

    modules, scale = list(tree(None, 0)), 1000 * len(rank.steps)
    rows = [
        [
            "  " * depth + x.name.rpartition("/")[2],
            str(x.instances),
            *(figure(us / scale) for us in (x.time_us, x.forward_us, x.backward_us, x.self_us)),
        ]
        for depth, x in modules
    ]
    columns = ["instances", "ms per step", "forward", "backward", "self"]
    minor = [index for index, (_, module) in enumerate(modules) if module.time_us <= least_us]
    heading = f"modules of rank {rank.rank}"
    return Table("top_modules", [heading], columns, rows, minor, name_column=heading)


def _roofline(rank: RankBreakdown, least_us: float) -> Table:
    rows = [
        [
            *(str(number), x.operator.removeprefix("aten::"), describe_inputs(x)),
            _calls(x.count, len(rank.steps)),
            *map(figure, (x.time_us / 1000 / len(rank.steps), x.tflops, x.gb_s)),
        ]
        for number, x in enumerate(rank.roofline, start=1)
    ]
    columns = ["calls", "ms per step", "TFLOP/s", "GB/s"]
    if any(point.bound for point in rank.roofline):
        columns.append("roofline")
        for row, point in zip(rows, rank.roofline, strict=True):
            row.append(f"{point.roofline_pct:.0f}% of {point.bound}" if point.bound else "")
    minor = [index for index, point in enumerate(rank.roofline) if point.time_us <= least_us]
    heading = f"matmuls of rank {rank.rank}"
    headings, narrow = ["", heading, "inputs"], ["GB/s", "calls"]
    return Table(
        "roofline", headings, columns, rows, minor, minor_columns=narrow, name_column=heading
    )


def _collectives(rank: RankBreakdown) -> Table:
    steps = len(rank.steps)
    rows = [
        [
            *(use.op, _calls(use.count, steps), size(use.bytes and use.bytes // steps)),
            *map(figure, (use.time_us / 1000 / steps, use.algbw_gb_s, use.busbw_gb_s)),
        ]
        for use in rank.collectives
    ]
    columns = ["calls", "bytes", "ms per step", "algbw GB/s", "busbw GB/s"]
    return Table("collectives", [f"collectives of rank {rank.rank}"], columns, rows)
