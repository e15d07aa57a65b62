"""What a training step puts on the network: in theory, and by the interface's counters."""

from collections.abc import Sequence
from statistics import median

from expbench.config.network import LOOPBACK
from expbench.results.samples import RankRecord
from expbench.results.schema import Communication, Node

_SEEN_SHARE = 0.5  # with less of the prediction than this, the traffic went round the kernel


def summarize_traffic(
    launches: Sequence[Sequence[RankRecord]], nodes: Sequence[Node], step_ms: float, on_cpu: bool
) -> Communication:
    """For the node that sends most."""
    first = launches[0]
    gradient_bytes = first[0].traffic.gradient_bytes
    summary = Communication(
        bucket_bytes=first[0].bucket_bytes,
        gradient_bytes=gradient_bytes,
        effective_gbit_s=gradient_bytes and 8 * gradient_bytes / step_ms / 1e6,
    )
    if not nodes or len(first) == 1:
        return summary

    def predicted(node: Node) -> float:
        is_loopback = node.interface == LOOPBACK and on_cpu  # then it carries every rank's bytes
        senders = range(len(first)) if is_loopback else node.ranks
        return sum(
            count
            for sender in senders
            for peer, count in (first[sender].traffic.sent_to or {}).items()
            if is_loopback or peer not in node.ranks
        )

    busiest = max(nodes, key=predicted)
    if all(rank.traffic.sent_to is not None for rank in first):
        summary.predicted_tx_bytes = round(predicted(busiest))
    counters = [ranks[busiest.ranks[0]].traffic for ranks in launches]
    sent = [each.interface_tx for each in counters if each.interface_tx is not None]
    received = [each.interface_rx for each in counters if each.interface_rx is not None]
    if sent and (on_cpu or 0 < _SEEN_SHARE * predicted(busiest) < median(sent)):
        summary.observed_tx_bytes = round(median(sent))
        summary.observed_rx_bytes = round(median(received))
    return summary
