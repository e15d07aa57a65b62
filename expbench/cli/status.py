"""Exit statuses."""

from collections.abc import Sequence

from expbench.results.schema import FAILURES, Result

OK, JOB_FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def exit_status(results: Sequence[Result]) -> int:
    if results and all(result.status == "skipped" for result in results):
        return BAD_INPUT  # for reasons that only the built models could show
    return JOB_FAILED if any(r.status in (*FAILURES, "cancelled") for r in results) else OK
