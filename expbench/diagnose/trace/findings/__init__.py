"""Rules that find bottlenecks in traced steps. docs/diagnosis.md lists them.

A rule applies if its bottleneck takes at least a threshold share of the step. The expected saving
is the part of that time that is on the critical path, and that the rule's advice should remove.
"""

from expbench.diagnose.trace.evidence import Evidence
from expbench.diagnose.trace.findings import host, kernels
from expbench.diagnose.trace.findings.communication import communication_findings
from expbench.diagnose.trace.findings.imbalance import imbalance_findings
from expbench.diagnose.trace.findings.precision import fp32_findings
from expbench.diagnose.trace.stragglers import Delay
from expbench.results.diagnosis import Finding


def findings(evidence: Evidence, delays: list[Delay]) -> list[Finding]:
    if evidence.sample.activity.lacks_kernels or not evidence.step_us:
        return []
    rules = (fp32_findings, *kernels.RULES, *host.RANGE_RULES)
    found = [each for rule in rules for each in rule(evidence)]
    if not any(each.activity.is_incomplete for step in evidence.steps for each in step):
        found += imbalance_findings(evidence, delays)
        found += communication_findings(evidence)
        found += [each for rule in host.IDLE_TIME_RULES for each in rule(evidence)]
    return sorted(found, key=lambda finding: -finding.at_stake_ms)
