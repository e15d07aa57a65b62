"""Whether a job spends much of its step on padding."""

from expbench.results.diagnosis import Finding
from expbench.results.schema import Result

LARGE_SHARE = 0.25  # of the positions
_RECOVERED = 0.5  # the share of the padding's time that packing saves; some work is fixed per step


def padding_finding(result: Result) -> Finding | None:
    share = result.throughput.padding_share
    if not (share and result.step_ms) or share < LARGE_SHARE:
        return None
    busy_ms = result.step_ms.mean - (result.phases_ms.data or 0)
    message = (
        f"{share:.0%} of the positions in a batch are padding. To save about "
        f"{_RECOVERED:.0%} of their time: try packing the sequences, or "
        "batching those of similar length and padding only to the longest"
    )
    return Finding("padding", _RECOVERED * share * busy_ms, message, None)
