"""The document of `expbench ab`: the comparison, and then both jobs, A first."""

from collections.abc import Collection, Sequence
from pathlib import Path

from expbench.compare import comparison
from expbench.compare.report import comparison_document
from expbench.report.document import Document
from expbench.results.collection import label, varying_keys
from expbench.results.schema import Result
from expbench.results.warnings import NOISE
from expbench.sweep.report.document import sweep_document


def compare_sides(results: Sequence[Result], limit: float | None) -> comparison.Comparison | None:
    """None unless both jobs could run. `limit` is that of the gate."""
    if len(results) != 2 or any(result.status == "skipped" for result in results):
        return None
    a, b = results
    found = comparison.compare([a], [b], b.job.margin)
    if keys := varying_keys(results):
        for pair in found.pairs:
            pair.name = pair.name or f"A: {label(a, keys)}, B: {label(b, keys)}"
    if limit is not None:
        comparison.apply_gate(found, limit)
    return found


def ab_document(
    results: Sequence[Result],
    found: comparison.Comparison | None,
    folder: Path,
    explained: Collection[str],
) -> Document:
    # Pairing cancels most of the noise that each job would warn of.
    document = sweep_document(results, folder, explained, with_ranking=False, hidden=NOISE)
    if found:
        verdict = comparison_document(found)
        document.summary = [*verdict.summary, *verdict.body, *document.summary]
    return document
