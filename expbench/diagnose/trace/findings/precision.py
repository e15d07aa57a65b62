"""The rule for matmuls and convolutions in fp32."""

from collections.abc import Iterator
from dataclasses import replace

from expbench.diagnose.trace.decoding import Gpu
from expbench.diagnose.trace.evidence import Advice, Evidence, Measured
from expbench.results.diagnosis import Finding, Summary

FP32_ON_GPU = 0.10
FP32_ON_CPU = 0.30  # below this, autocast's casts would take much of what bf16 saves

_SAVED = 0.5  # of their time; tensor cores and AMX are 4 to 8 times as fast on paper
_VOLTA, _AMPERE = 7, 8
_WHAT = "is fp32 matmuls and convolutions"
_NUMERICS = "A lower precision is faster, but changes the numerics"


def fp32_findings(evidence: Evidence) -> Iterator[Finding]:
    if evidence.gpu:
        yield from _on_gpu(evidence, evidence.gpu)
    elif (cost := _on_cpu(evidence)) and _is_finding_on_cpu(evidence):
        what = f"{evidence.describe(cost, _WHAT)}, and this CPU has bf16 instructions. {_NUMERICS}"
        cost_us = evidence.unprofiled(cost.critical_us)
        yield evidence.finding("fp32_matmul", cost_us, what, _bf16("cpu"), saved=_SAVED)


def with_fp32_share(summary: Summary, evidence: Evidence) -> Summary:
    """States a CPU's fp32 matmuls, if they get no finding."""
    if not (cost := _on_cpu(evidence)) or _is_finding_on_cpu(evidence):
        return summary
    remark = "this CPU has no faster dtype: it lacks bf16 instructions"
    if evidence.context.has_fast_bf16:
        remark = "this CPU has instructions for train.precision=bf16, which changes the numerics"
    message = f"{summary.message} The matmuls are in fp32, and {remark}."
    return replace(summary, message=message, fp32_matmul_share=cost.share)


def _is_finding_on_cpu(evidence: Evidence) -> bool:
    """In a step that expbench built, fp32 is a setting of the benchmark, and not a fault."""
    return bool(evidence.context.has_fast_bf16 and not evidence.job)


def _on_cpu(evidence: Evidence) -> Measured | None:
    """A CPU operator's name does not give its dtype, so the job must have observed that."""
    context = evidence.context
    if evidence.gpu or evidence.sample.activity.lacks_kernels or not evidence.step_us:
        return None
    if context.compute_dtype != "fp32" or context.has_fast_bf16 is None:
        return None
    return cost if (cost := evidence.cost("cpu_matmul")).share >= FP32_ON_CPU else None


def _on_gpu(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    if (cost := evidence.cost("fp32_matmul")).share < FP32_ON_GPU:
        return
    what, remark = f"{_WHAT}, without tensor cores", _NUMERICS
    if "AMD" in gpu.model:  # its matrix cores take fp32 too, at an eighth of the rate
        what, advice = _WHAT, _bf16("cuda")
    elif (gpu.generation or _AMPERE) >= _AMPERE:
        in_torch = 'TF32, with torch.set_float32_matmul_precision("high"), or autocast to bfloat16'
        advice = Advice(in_torch, "train.tf32=true")
        remark += f", TF32 less than {evidence.override_of(_bf16('cuda')) or 'bf16'}"
    elif gpu.generation == _VOLTA:
        in_torch = 'torch.autocast("cuda", torch.float16) and a GradScaler'
        advice = Advice(in_torch, "train.precision=fp16")
    else:
        return
    what = f"{evidence.describe(cost, what, is_inflated=False)}. {remark}"
    yield evidence.finding("fp32_matmul", cost.critical_us, what, advice, saved=_SAVED)


def _bf16(device: str) -> Advice:
    return Advice(f'torch.autocast("{device}", torch.bfloat16)', "train.precision=bf16")
