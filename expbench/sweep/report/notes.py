"""Errors, findings and warnings for the terminal: each once, with the jobs that it applies to."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from expbench.diagnose.report import finding_lines
from expbench.results.schema import Result
from expbench.results.warnings import NOISE
from expbench.sweep.report.wording import abridged, error_summary

MAX_NOTES = 12  # of each kind, such as errors or warnings
_MAX_JOBS_LISTED = 12
_ORDER = {"finding": 1, "warning": 2, "note": 3}  # errors come first
_SEE_ABOVE = "The cause is above, and `expbench status` shows it again."
# Warnings that differ from job to job only in their figures.
_OF_STEPS = ("steps_got_faster", "steps_got_slower", "recurring_slow_step")
_FIGURE = re.compile(r"[\d,.]+")
_IN_THE_REPORT = "See the report, or `expbench analyze` on the job's folder."
_NOISY = "Noisy results. Stop other work on the machine, or add launches."


def grouped_notes(
    results: Sequence[Result], explained: Collection[str], hidden: Collection[str] = ()
) -> Iterator[str]:
    """Of several jobs, only the first has its findings listed."""
    notes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    with_findings, first_alike, quoted = [], dict[str, str](), dict[str, str]()
    for result in results:
        if result.error and result.name not in explained:
            notes[result.status][error_summary(result.error)].append(result.name)
        elif result.error and len(results) > 1:
            notes[result.status][_SEE_ABOVE].append(result.name)
        if result.diagnosis and result is results[0]:
            for line in finding_lines(result.diagnosis):
                notes["finding"][line].append(result.name)
        elif result.diagnosis and result.diagnosis.findings:
            with_findings.append(result.name)
        if result.launches:
            for note in result.notes:
                notes["note"][note].append(result.name)
        for warning, kind in zip(result.warnings, result.warning_kinds, strict=True):
            if kind not in hidden:
                is_noise = len(results) > 2 and kind in NOISE
                text = _NOISY if is_noise else warning
                text = first_alike.setdefault(
                    _FIGURE.sub("", text) if kind in _OF_STEPS else text, text
                )
                notes["warning"][text].append(result.name)
                if text not in (warning, _NOISY):
                    quoted[text] = f" These figures are of job {notes['warning'][text][0]}."
    if with_findings:
        notes["finding"][_IN_THE_REPORT] = with_findings
    for kind in sorted(notes, key=lambda kind: _ORDER.get(kind, 0)):
        for text, names in list(notes[kind].items())[:MAX_NOTES]:
            yield f"{kind}{job_suffix(names, len(results))}: {text}{quoted.get(text, '')}"
        if len(notes[kind]) > MAX_NOTES:
            yield f"{kind}: {len(notes[kind]) - MAX_NOTES} more are in the report."


def job_suffix(names: Sequence[str], jobs: int) -> str:
    if len(names) == jobs:
        return " (all jobs)" if jobs > 1 else ""
    listed = abridged(sorted(names, key=lambda name: name.zfill(8)), _MAX_JOBS_LISTED)
    return f" (jobs {listed})" if len(names) > 1 else f" (job {listed})"
