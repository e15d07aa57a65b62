"""Diagnosing a job that expbench ran, whose settings are therefore known."""

from statistics import median

from expbench.config.limits import SELECTIVE
from expbench.diagnose.loader import loader_finding
from expbench.diagnose.padding import padding_finding
from expbench.diagnose.script_overrides import acts_on_script
from expbench.diagnose.trace.diagnose import diagnose
from expbench.diagnose.trace.evidence import Context
from expbench.diagnose.trace.overrides import OverrideCheck, Rules
from expbench.diagnose.trace.reading import Reading
from expbench.diagnose.trace.slow_step import add_slow_step
from expbench.results.diagnosis import Diagnosis
from expbench.results.directory import RunDirectory
from expbench.results.schema import Result

_MAX_RECOMPUTED = 1 / 3  # of the FLOPs: with frozen weights, backward costs one forward


def diagnose_job(
    directory: RunDirectory, result: Result, task: Rules, reading: Reading | None = None
) -> Diagnosis:
    context = job_context(result, task)
    diagnosis = diagnose(directory.path, context, reading)
    if result.slow_step:
        add_slow_step(diagnosis, result.slow_step, directory.slow_step_traces, context, reading)
    if result.step_ms:
        _in_terms_of(diagnosis, result.step_ms.mean)
    if result.phases_ms.data is not None:  # the timed steps are the better evidence
        others = [each for each in diagnosis.findings if each.kind != "data_loading"]
        diagnosis.findings = [loading, *others] if (loading := loader_finding(result)) else others
    if padding := padding_finding(result):
        findings = diagnosis.findings
        later = (n for n, each in enumerate(findings) if each.at_stake_ms < padding.at_stake_ms)
        findings.insert(next(later, len(findings)), padding)
    return diagnosis


def _in_terms_of(diagnosis: Diagnosis, step_ms: float) -> None:
    """The job's mean step may be shorter than that of the one launch that was traced."""
    scale = min(1, step_ms / (diagnosis.step_ms or step_ms))
    for finding in diagnosis.findings:
        finding.at_stake_ms *= scale
    diagnosis.step_ms = step_ms


def job_context(result: Result, task: Rules) -> Context:
    job, slow = result.job, result.slow_step
    timed_ms = median(result.launches[0].step_ms) if result.launches else None
    timed_ms = slow.usual_step_ms if slow else timed_ms
    nodes = result.environment.nodes if result.environment else []
    return Context(
        job=job if job.has_workload else None,
        timed_step_us=timed_ms and 1000 * timed_ms,
        is_cpu_loopback=job.device == "cpu" and len(nodes) == 1,
        experts=result.experts,
        slow_step_extra_us=1000 * (slow.step_ms - slow.usual_step_ms) if slow else None,
        given=result.overrides,
        checked=OverrideCheck(job, result.overrides, task),
        acts_on_script=lambda override: job.script.is_given and acts_on_script(result, override),
        compute_dtype=result.model.compute_dtype,
        has_fast_bf16=result.environment.has_fast_bf16 if result.environment else None,
        recomputed_flops_share=_recomputed_flops_share(result),
    )


def _recomputed_flops_share(result: Result) -> float | None:
    """Only if a key checkpoints whole blocks, since the hardware's FLOPs include masked work."""
    if not result.compile.graphs or result.job.parallelism.checkpointing in (0, *SELECTIVE):
        return None
    needed, done = result.model.flops_per_step, result.model.hardware_flops_per_step
    return min(1 - needed / done, _MAX_RECOMPUTED) if needed and done else None
