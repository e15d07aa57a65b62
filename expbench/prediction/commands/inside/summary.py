"""Recording a script's update, and putting together all that the driver needs."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from expbench.measure.optimizers import optimizer_state, parameters_of
from expbench.models.nested import tensors_in
from expbench.prediction.caveats import RANDOM_NUMBERS
from expbench.prediction.commands.inside.microbatch import Microbatch
from expbench.prediction.commands.inside.models import Models
from expbench.prediction.commands.inside.script import FakeScript
from expbench.prediction.commands.records import Recorded, ScriptSetup
from expbench.prediction.events import (
    Allocation,
    Event,
    MatmulCall,
    Operator,
    Recording,
    Segment,
    Update,
)
from expbench.prediction.recording.operators import dtype_for_mfu
from expbench.script.changes.fused_optimizer import FUSABLE
from expbench.script.checking.places import running_framework
from expbench.script.counting import Counted, count
from expbench.script.observer.calls import has_sequence_first_layer
from expbench.script.observer.records import StepRecord

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_ZERO = "ZeroRedundancyOptimizer"
_NEVER_CUDA = "The script never asked for CUDA. It is predicted as if it trained on the GPU."
_NO_GROUP = "The script does not synchronize its ranks' gradients, so each trains by itself."
_OFFLOADS = (
    "It moves weights or activations to the CPU. They are counted on the GPU, and moving them is "
    "taken to take no time."
)
_SIZES_VARY = (
    "Its batches differ in size. Every microbatch is taken to be like the largest of one step, and "
    "a longer one later in the run would need more memory."
)


def summarize(
    script: FakeScript,
    models: Models,
    optimizers: Sequence[Optimizer],
    microbatches: Sequence[Microbatch],
    recorded: Microbatch,
    step: StepRecord,
    input_sizes: set[int],
) -> Recorded:
    log, modules = script.tracer.log, [x for model in models.called for x in model.modules()]
    counted = _count(recorded, step, len(microbatches), list(models.called))
    if (gpu := script.request.gpu) and gpu.has_tf32:
        _run_convolutions_in_tf32(log.segments)
    segments, dtype = log.segments, _matmul_dtype(log.segments)
    log.add_unused(models.parameters.values())
    _match_frees([x.forward for x in segments] + [x.backward for x in segments[::-1]])
    update = _record_update(script, models, optimizers)
    world_size = dist.get_world_size() if dist.is_initialized() else script.request.job.processes
    on_node = min(world_size, script.request.ranks_per_node)
    tables = (each.num_embeddings for each in modules if isinstance(each, nn.Embedding))
    setup = ScriptSetup(
        world_size=world_size,
        ranks_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", on_node)),
        settings=_settings(script, models, optimizers, recorded, dtype),
        microbatches=len(microbatches),
        rows=max((call.rows for call in recorded.calls), default=None),
        samples=counted.samples,
        tokens=counted.tokens,
        vocabulary=max(tables, default=None),
        loaded_bytes=script.wrappers.loaded_bytes,
        recomputes=script.tracer.has_recomputed,
        has_batch_norm=any(isinstance(x, _BATCH_NORMS) and x.training for x in modules),
        can_fuse_optimizer=any(type(each) in FUSABLE for each in optimizers),
        framework=running_framework(),
    )
    first, watchers = microbatches[0], models.watchers
    caveats = [*script.caveats, *watchers.caveats, *_caveats(script, setup, recorded)]
    is_padded = bool(counted.tokens and counted.positions and counted.tokens < counted.positions)
    if len(input_sizes) > 1 or is_padded:
        caveats.append(_SIZES_VARY)
    is_sharded = str(script.wrappers.settings.get("data")).startswith("fsdp")
    recording = Recording(
        segments,
        update,
        batch_bytes=0,
        buffer_bytes=recorded.resident_bytes,
        tokens_per_sample=None,
        compute_dtype=dtype_for_mfu(segments) or dtype,
        knows_flops=watchers.knows_flops,
        has_own_step=False,
        caveats=list(dict.fromkeys(caveats)),
        keeps_gradients=first.has_gradients_in_forward,
        never_frees_gradients=first.has_gradients_in_backward,
        syncs_every_microbatch=first.synchronizes and not is_sharded,
        skips_sync=is_sharded and not first.synchronizes,
    )
    return Recorded(setup, recording)


def _count(
    recorded: Microbatch, step: StepRecord, microbatches: int, models: Sequence[nn.Module]
) -> Counted:
    """Of the recorded microbatch. Only the whole step can be compared with what a loader gave."""
    is_sequence_first = has_sequence_first_layer(models)
    own = count([StepRecord(recorded.calls)], is_sequence_first)
    whole = count([step], is_sequence_first)
    if own.samples or not whole.samples:
        return own
    return Counted(whole.samples / microbatches, own.tokens, own.positions)


def _run_convolutions_in_tf32(segments: Sequence[Segment]) -> None:
    """That is cuDNN's default, whatever matmuls do."""
    if torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        return
    for event in (x for segment in segments for x in (*segment.forward, *segment.backward)):
        if isinstance(event, Operator) and event.name.startswith("convolution"):
            work = event.work
            if isinstance(work, MatmulCall) and work.dtype == "fp32":
                event.work = MatmulCall(work.batch, work.rows, work.columns, work.depth, "tf32")


def _matmul_dtype(segments: Sequence[Segment]) -> str:
    """That of most FLOPs in linear layers. Unfused attention may be in fp32 under any autocast."""
    flops = Counter[tuple[bool, str]]()
    for event in (event for segment in segments for event in segment.forward):
        if isinstance(event, Operator) and isinstance(event.work, MatmulCall):
            flops[event.work.batch == 1, event.work.dtype] += round(event.work.flops)
    return max(flops, key=lambda kind: (kind[0], flops[kind]), default=(True, "fp32"))[1]


def _match_frees(passes: Sequence[list[Event]]) -> None:
    """Gives each its allocation's category, or drops it if the recording did not allocate that.

    So the last step's gradients are not freed here: the simulator holds and frees those itself.
    """
    allocations = (x for each in passes for x in each if isinstance(x, Allocation) and x.bytes > 0)
    categories = {x.storage: x.category for x in allocations}
    for each in passes:
        each[:] = [
            Allocation(x.storage, x.bytes, categories[x.storage])
            if isinstance(x, Allocation)
            else x
            for x in each
            if not isinstance(x, Allocation) or x.storage in categories
        ]


def _record_update(script: FakeScript, models: Models, optimizers: Sequence[Optimizer]) -> Update:
    """Records their second step, because the first also makes the state."""
    log = script.tracer.log
    log.begin(None)
    clipping, log.update = log.update, []
    held = {s: size for s, size in models.other_storages().items() if s in log.live}
    models.restore_dtypes()
    whole = _unsharded(optimizers)
    for group in (group for optimizer in whole for group in optimizer.param_groups):
        if script.is_gpu and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True  # torch's default on a GPU
    for phase in (None, "update"):
        log.begin(phase)
        for optimizer in whole:
            optimizer.step()
    log.begin(None)
    events = [*(Allocation(s, size, "temporary") for s, size in held.items()), *log.update]
    events[:0] = [event for event in clipping if isinstance(event, Operator)]
    _match_frees([events])
    trained = [each for each in models.parameters.values() if each.trains]
    state = sum(each.nbytes for each in tensors_in(optimizer_state(whole)))
    return Update(events, len(trained), sum(each.elements for each in trained), state)


def _unsharded(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """ZeRO's inner optimizer has only rank 0's parameters, and the simulator needs all."""
    sharded: list[Any] = [each for each in optimizers if type(each).__name__ == _ZERO]
    for each in sharded:
        known = set(parameters_of([each.optim]))
        each.optim.add_param_group({"params": [x for x in parameters_of([each]) if x not in known]})
    return list(dict.fromkeys(vars(each).get("optim", each) for each in optimizers))


def _settings(
    script: FakeScript,
    models: Models,
    optimizers: Sequence[Optimizer],
    recorded: Microbatch,
    dtype: str,
) -> dict[str, Any]:
    parallelism = {"data": "none", **script.wrappers.settings}
    if any(type(each).__name__ == _ZERO for each in models.optimizers):
        parallelism["data"] = "zero1"
    trained = {weight for weight, each in models.parameters.items() if each.trains}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {
        **{f"parallelism.{name}": value for name, value in parallelism.items()},
        **script.compile_calls.settings(trained, models.blocks, recorded.is_compiled_whole),
        "train.precision": dtype if dtype in ("bf16", "fp16") else "fp32",
        "train.tf32": script.is_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32",
        "train.fused_optimizer": any(group.get("fused") for group in groups),
    }


def _caveats(script: FakeScript, setup: ScriptSetup, recorded: Microbatch) -> Iterator[str]:
    if script.is_gpu and not script.tensors.has_asked_for_cuda:
        yield _NEVER_CUDA
    if setup.world_size > 1 and not (script.wrappers.modules or script.tracer.has_communicated):
        yield _NO_GROUP
    if script.tracer.has_drawn:
        yield RANDOM_NUMBERS
    if script.tensors.has_offloaded:
        yield _OFFLOADS
    calls = script.compile_calls
    names = set() if recorded.is_compiled_whole else set(calls.functions)
    if "compiler.backend" not in setup.settings:
        names.update(type(module).__name__ for module in calls.modules)
    if names:
        yield f"What it compiles, {', '.join(sorted(names))}, is taken to run eager operators."
