"""Rules for computation that a better kernel would do sooner, or not at all."""

import re
from collections.abc import Iterator

from expbench.diagnose.trace.evidence import Advice, Evidence, Measured
from expbench.results.diagnosis import Finding

UNFUSED_ATTENTION = CONTIGUOUS = 0.10
UNALIGNED = CHANNELS_FIRST = RECOMPUTATION = 0.05
ELEMENTWISE = SMALL_BATCH = 0.40
OPTIMIZER, UNFUSED_OPTIMIZER = 0.40, 0.15

# The share of a kernel's time that a faster one is assumed to save. Tensor cores are 4 to 8 times
# as fast on paper, and a fused kernel passes over its tensors once instead of several times.
_SAVED = 0.5
_ATTENTION_DROPOUT = re.compile(r"att(n|ention)\w*drop")


def _recomputation(evidence: Evidence) -> Iterator[Finding]:
    cost = evidence.cost("recomputation")
    if cost.share < RECOMPUTATION and (flops_share := evidence.context.recomputed_flops_share):
        matmul_us = evidence.typical(lambda x: x.parts["matmul"] + x.parts["attention"], max)
        time_us = flops_share * matmul_us
        cost = Measured(time_us / evidence.step_us, time_us, ", judging by its FLOPs", None)
    if cost.share < RECOMPUTATION:
        return
    what = evidence.describe(cost, f"recomputes forward in backward{cost.detail}")
    what += ". Keeping the activations instead takes more memory"
    in_torch = "turning off activation checkpointing (torch.utils.checkpoint), if they fit"
    choices = Advice(in_torch, "parallelism.checkpointing=off"), Advice(in_torch)
    yield evidence.finding("recomputation", evidence.unprofiled(cost.critical_us), what, *choices)


def _unaligned(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("unaligned_shapes")).share >= UNALIGNED:
        what = "is matmuls with a size that is not a multiple of 8"
        what += f", such as {cost.detail}" if cost.detail else ""
        what = evidence.describe(cost, what, is_inflated=False)
        advice = Advice("padding that size to a multiple of 64")
        yield evidence.finding("unaligned_shapes", cost.critical_us, what, advice, saved=_SAVED)


def _unfused_attention(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("unfused_attention")).share < UNFUSED_ATTENTION:
        return
    what = evidence.describe(cost, "is the softmax, masks and copies of unfused attention")
    advice = Advice("torch.nn.functional.scaled_dot_product_attention")
    if cost.detail == "math":
        cause, advice = _why_math_kernel(evidence)
        what += f". SDPA ran its math kernel{cause}"
    yield evidence.finding("unfused_attention", evidence.unprofiled(cost.critical_us), what, advice)


def _why_math_kernel(evidence: Evidence) -> tuple[str, Advice]:
    """Never advises forcing a fused kernel: SDPA would have chosen one if it could run."""
    job = evidence.job
    kernel = job.train.attention if job else evidence.context.given.get("train.attention")
    is_forced = kernel == "math"
    activities = (observed.activity for observed in evidence.steps[-1])
    if not evidence.gpu and any(each.has_dropout_in_math_attention for each in activities):
        args = job.model.args if job and job.model.is_built_in else {}
        overrides = [
            f"model.args.{x}=0.0" for x in args if _ATTENTION_DROPOUT.search(x) and args[x]
        ]
        if overrides and is_forced:
            overrides.append("train.attention=auto")
        cause = ", the only one with dropout on CPU. If the model can do without that dropout"
        return cause, Advice("dropout_p=0 in its attention", " ".join(overrides) or None)
    if is_forced:
        return ", as it was told to", Advice("", "train.attention=auto")
    if evidence.gpu:
        return ", because of sdpa_kernel() or its inputs' dtype, mask or head size", Advice(
            "torch.backends.cuda.can_use_efficient_attention(params, debug=True), which says why"
        )
    return ", because of sdpa_kernel() or its inputs", Advice(
        "4-D inputs with one head size and a last stride of 1, and a 2-D or 4-D mask that needs "
        "no gradient"
    )


def _layout(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("channels_first")).share >= CHANNELS_FIRST:
        what = "converts between NCHW and NHWC around convolutions"
        what = evidence.describe(cost, what, is_inflated=False)
        in_torch = ".to(memory_format=torch.channels_last) on the model and its inputs"
        choices = Advice(in_torch, "train.channels_last=true"), Advice(in_torch)
        yield evidence.finding("layout_conversion", cost.critical_us, what, *choices)
    if (cost := evidence.cost("contiguous")).share >= CONTIGUOUS:
        where = f", longest{cost.detail}" if cost.detail else ""
        what = evidence.describe(cost, f"copies tensors to make them contiguous{where}")
        advice = Advice("a layout that needs no .contiguous() or .reshape() after a transpose")
        yield evidence.finding(
            "layout_conversion", evidence.unprofiled(cost.critical_us), what, advice
        )


def _elementwise(evidence: Evidence) -> Iterator[Finding]:
    is_compiled = evidence.job and evidence.job.compiler.backend == "inductor"
    if (cost := evidence.cost("elementwise")).share >= ELEMENTWISE and not is_compiled:
        what = "is elementwise kernels and reductions, which can be fused"
        what = evidence.describe(cost, what, is_inflated=False)
        advice = Advice("torch.compile", "compiler=inductor")
        yield evidence.finding("elementwise", cost.critical_us, what, advice, saved=_SAVED)


def _small_batch(evidence: Evidence) -> Iterator[Finding]:
    if (cost := evidence.cost("small_batch")).share >= SMALL_BATCH:
        what = f"is linear layers with only {cost.detail}, whose time is that of reading weights"
        what, cost_us = evidence.describe(cost, what), evidence.unprofiled(cost.critical_us)
        yield evidence.finding("small_batch", cost_us, what, evidence.larger_batch, saved=1 / 2)


def _optimizer(evidence: Evidence) -> Iterator[Finding]:
    cost, job = evidence.cost("optimizer"), evidence.job
    cost_us = evidence.unprofiled(cost.critical_us)
    can_fuse = not job or not (job.train.fused_optimizer or job.train.optimizer == "sgd")
    if cost.detail.startswith("unfused") and can_fuse:
        if cost.share >= UNFUSED_OPTIMIZER:
            what = evidence.describe(cost, "is the optimizer, which is not fused")
            override = None if cost.detail.endswith("Adagrad") else "train.fused_optimizer=true"
            advice = Advice("fused=True in its constructor", override)
            yield evidence.finding("optimizer", cost_us, what, advice, saved=_SAVED)
    elif cost.share >= OPTIMIZER:
        choices = [evidence.larger_batch]
        # On one machine's CPUs, sending the updated weights takes as long as updating them.
        if _can_shard_optimizer(evidence) and not evidence.context.is_cpu_loopback:
            # parallelism=zero1 would also reset the job's other mesh axes.
            key = "parallelism.data" if job and job.dims.model * job.dims.ep > 1 else "parallelism"
            choices.insert(0, Advice("ZeroRedundancyOptimizer", f"{key}=zero1"))
        what = evidence.describe(cost, "is the optimizer")
        yield evidence.finding("optimizer", cost_us, what, *choices, saved=_SAVED)


def _can_shard_optimizer(evidence: Evidence) -> bool:
    if job := evidence.job:
        strategy = job.parallelism.strategy
        return job.dims.batch > 1 and strategy.uses_ddp and not strategy.shards_optimizer_only
    activity = evidence.sample.activity
    has_replicas = activity.uses_ddp and (activity.origin.world_size or 1) > 1
    is_script = evidence.context.acts_on_script("parallelism=zero1")
    return is_script and has_replicas and not activity.shards_optimizer


RULES = (
    _recomputation,
    _unaligned,
    _unfused_attention,
    _layout,
    _elementwise,
    _small_batch,
    _optimizer,
)
