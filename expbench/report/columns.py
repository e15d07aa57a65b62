"""The figures that the terminal's table and the page's both show."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from expbench.analysis.statistics import relative_error
from expbench.report.units import figure, percent, size
from expbench.report.wording import VERDICTS
from expbench.results.schema import Result


class Column(NamedTuple):
    heading: str
    value: Callable[[Result], Any]  # None where there is none
    spell: Callable[[Any], str] = figure

    def text(self, result: Result) -> str:
        return "" if (value := self.value(result)) is None else self.spell(value)


def _gradient_rate(result: Result) -> float | None:
    is_spread = result.environment and len(result.environment.nodes) > 1
    is_the_point = is_spread or result.config["model"]["name"] == "gradient_stack"
    return result.communication.effective_gbit_s if is_the_point else None


_COLUMNS = (
    Column(
        "global batch",
        lambda r: r.config["train"]["global_batch_size"] if r.launches else None,
        str,
    ),
    Column("samples/s", lambda r: r.throughput.samples_per_s),
    Column("tokens/s", lambda r: r.throughput.tokens_per_s),
    Column("step ms", lambda r: r.step_ms and r.step_ms.median),
    Column("95% CI", lambda r: r.step_ms and relative_error(r.step_ms), "±{:.1%}".format),
    Column("MFU", lambda r: r.throughput.mfu, percent),
    Column("peak memory", lambda r: r.memory.peak_bytes, size),
    Column("gradient Gbit/s", _gradient_rate),
    Column("bubble", lambda r: r.pipeline and r.pipeline.measured_bubble, percent),
    Column("verify", lambda r: r.verification and VERDICTS[r.verification.passed], str),
    Column("compile s", lambda r: r.compile.cold_s),
)


def columns_for(results: Sequence[Result]) -> list[Column]:
    return [column for column in _COLUMNS if any(map(column.text, results))]
