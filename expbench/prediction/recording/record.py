"""Building a job's model without weights, splitting it, and recording one microbatch.

What happens inside a block is the job's own code: float8, tp, cp, ep and checkpointing. Data
parallelism and pipelines only move whole segments and their parameters, so the simulator adds them.
"""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import loss_parallel

from expbench.compat.autocast import cuda_autocast_on_cpu
from expbench.compat.dispatch import is_in_backward, watching_triton
from expbench.compat.weightless import fake_process_group
from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.models.batches import Batch
from expbench.models.blocks import block_names
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload, WorkloadError, call
from expbench.prediction import caveats
from expbench.prediction.events import AttentionCall, Recording, Segment, Unmodelled
from expbench.prediction.recording.accelerator import gpu_kernels
from expbench.prediction.recording.build import build_without_weights
from expbench.prediction.recording.draws import DrawingTracer, Draws
from expbench.prediction.recording.fusion import fuse_segments
from expbench.prediction.recording.operators import dtype_for_mfu
from expbench.prediction.recording.random_work import record_random_work
from expbench.prediction.recording.repeats import Repeats
from expbench.prediction.recording.segments import SegmentLog, trained_layers
from expbench.prediction.recording.watchers import Watchers
from expbench.prediction.recording.weights import FakeWeights
from expbench.train.engine import precision
from expbench.train.engine.build import build_batches
from expbench.train.engine.step import run_own_step
from expbench.train.parallel.apply import parallel_attention, split_layers
from expbench.train.parallel.checkpointing import apply_checkpointing
from expbench.train.parallel.context.batches import SplitSequences, with_weighted_loss
from expbench.train.parallel.context.huggingface import drop_masks
from expbench.train.parallel.dtypes import mixed_dtypes
from expbench.train.parallel.float8 import float8_layers
from expbench.train.parallel.mesh import Mesh, build_mesh
from expbench.train.parallel.parameters import full_tensor
from expbench.train.plan import plan_of


def record(job: Job) -> Recording:
    """Takes the result of `one_microbatch`. Raises Conflict or Unmodelled."""
    if dist.is_initialized():
        raise ConfigError("predict uses a process group of its own: call it outside of yours.")
    with fake_process_group(job.processes), _keeping_torch_settings():
        try:
            return record_random_work(partial(_record_step, job))
        except (ConfigError, Unmodelled):
            raise
        except WorkloadError as error:
            raise Unmodelled(str(error)) from None
        except Exception as error:  # a user's model may do anything
            raise Unmodelled(caveats.failed_without_weights(error)) from error


def _record_step(job: Job, draws: Draws, skips_repeats: bool) -> Recording:
    recorder = _Recorder(job, draws)
    try:
        return recorder.record(skips_repeats)
    except Exception:
        if not recorder.has_skipped:
            raise
    draws.restart()
    return _Recorder(job, draws).record(skips_repeats=False)


class _Recorder:
    def __init__(self, job: Job, draws: Draws) -> None:
        self._draws = draws
        self._target, self._is_gpu = job, job.device != "cpu"
        self._job = updated(job, {"device": "cpu"})
        self._plan = plan_of(job)
        self._mesh = build_mesh(job.dims, torch.device("cpu"))
        self._log, self._caveats = SegmentLog(), list[str]()
        is_half = job.train.precision != "fp32" or job.parallelism.param_dtype in ("bf16", "fp16")
        has_ring = self._is_gpu and is_half and job.train.attention != "math"
        self._ring = job.dims.cp if has_ring else 1
        self._tracer = DrawingTracer(draws, self._log, _axes(self._mesh), self._ring)
        # Without a ring, cp puts its attention in a selective checkpoint.
        self._tracer.is_selective = (
            bool(self._plan.checkpoints_selectively) or job.dims.cp > self._ring
        )
        self.has_skipped = False

    def record(self, skips_repeats: bool) -> Recording:
        job, tracer = self._job, self._tracer
        with self._autocast_rules():  # importing the model makes its decorators
            workload = build_without_weights(job)
        model, blocks = workload.module, block_names(workload)
        compute_dtype = precision.compute_dtype(self._target, model)
        buffer_bytes = sum(each.nbytes for each in model.buffers())
        batch, workload = self._first_microbatch(workload)
        checkpointed = self._checkpointed(blocks)
        layers = trained_layers(model, blocks, frozen=job.train.loss_chunks > 1)
        repeats = Repeats(model, blocks if skips_repeats else [], checkpointed)
        self.has_skipped = bool(repeats.templates)

        in_float8 = self._float8_layers(model, blocks)
        split_layers(workload, blocks, self._target, self._mesh)
        apply_checkpointing(model, checkpointed, self._plan.checkpoints_selectively)
        self._log.watch(model, layers, blocks)
        repeats.watch(model, blocks)
        weights = FakeWeights(workload, job, tracer, in_float8)
        watchers = Watchers(tracer, model, is_gpu=self._is_gpu)
        self._run(workload, batch, weights, watchers)
        update = weights.record_update(uses_foreach=self._is_gpu)

        segments = self._log.segments
        works = (getattr(event, "work", None) for segment in segments for event in segment.forward)
        if self._ring > 1 and not any(isinstance(work, AttentionCall) for work in works):
            raise Unmodelled(caveats.NO_RING)
        self._log.add_unused(weights.parameters)
        if job.compiler.backend == "inductor":
            fuse_segments(segments, self._plan.compiles_root)
        self._log.separate_caches()
        restored = repeats.restore(segments)
        return Recording(
            restored,
            update,
            batch_bytes=sum(each.nbytes for each in tensors_in(batch)),
            buffer_bytes=buffer_bytes,
            tokens_per_sample=workload.tokens_per_sample,
            compute_dtype=dtype_for_mfu(restored) or compute_dtype,
            knows_flops=watchers.knows_flops,
            has_own_step=workload.step is not None,
            caveats=list(dict.fromkeys([*self._caveats_of(model, segments), *watchers.caveats])),
        )

    def _autocast_rules(self) -> AbstractContextManager[None]:
        if not self._is_gpu:
            return nullcontext()
        return cuda_autocast_on_cpu(on_guess=lambda: self._caveats.append(caveats.EARLY_AUTOCAST))

    def _first_microbatch(self, workload: Workload) -> tuple[Batch, Workload]:
        job, mesh = self._job, self._mesh
        # Our own batch functions also work under the tracer, where a large batch takes no memory.
        with self._tracer if job.model.is_ours else nullcontext():
            batches = build_batches(workload, job, 0, mesh.device, mixed_dtypes(job.parallelism)[0])
        if workload.dataset is not None:
            self._caveats.append(caveats.DATASET)
        if mesh.context:
            batches = SplitSequences(batches, workload.module, mesh.context)
            drop_masks(workload.module, workload.tokens_per_sample)
            workload = with_weighted_loss(workload)
        return batches.peek()[0], workload

    def _checkpointed(self, blocks: Sequence[str]) -> Sequence[str]:
        job, budget = self._job, self._job.compiler.activation_memory_budget
        if budget == 1 or not job.compiler.backend or job.parallelism.checkpointing:
            return self._plan.checkpointed(blocks)
        self._caveats.append(caveats.MEMORY_BUDGET)
        return blocks[: round((1 - budget) * len(blocks))]

    def _float8_layers(self, model: nn.Module, blocks: Sequence[str]) -> set[str]:
        if self._job.train.precision != "float8":
            return set()
        if not self._is_gpu:
            raise Unmodelled(caveats.EMULATED_FLOAT8)
        return float8_layers(model, blocks, self._target)

    def _run(
        self, workload: Workload, batch: Batch, weights: FakeWeights, watchers: Watchers
    ) -> None:
        job, mesh = self._job, self._mesh
        if self._ring > 1:  # the whole ring is then one operator
            mesh = replace(mesh, context=None)
        contexts = [
            watching_triton(_refuse_triton),
            gpu_kernels(job.train.attention) if self._is_gpu else precision.attention_backend(job),
            self._autocast_rules(),
            parallel_attention(workload, job, mesh)(),
        ]
        if self._plan.splits_loss:
            contexts.append(loss_parallel())
        # The masks of cp only stand for the causal flag.
        contexts.append(
            watchers.watching(
                reads_masks=job.dims.cp == 1, emulates_grouped=not job.model.is_built_in
            )
        )
        optimizers = weights.idle_optimizers() if workload.step else []
        with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
            for context in (*contexts, self._draws.on_the_host(workload.module), self._tracer):
                stack.enter_context(context)
            self._log.begin("forward")
            if workload.step:
                self._own_step(workload, batch, optimizers)
            else:
                self._forward_and_backward(workload, batch)
            self._log.begin(None)

    def _forward_and_backward(self, workload: Workload, batch: Batch) -> None:
        with precision.autocast(self._job):
            output = call(workload.module, batch.inputs)
            self._log.end_model()
            loss = full_tensor(workload.loss_of(output, batch.targets))
            del output  # as in the job, which keeps only what backward needs
        if self._job.train.mode != "forward":
            self._log.begin("backward")
            loss.backward()

    def _own_step(self, workload: Workload, batch: Batch, optimizers: list[Any]) -> None:
        """What follows its backward, such as clipping, is counted with the optimizers' step."""
        log, backward = self._log, torch.autograd.backward

        def in_its_phase(*args: Any, **kwargs: Any) -> None:
            if is_in_backward():  # as a reentrant checkpoint's
                return backward(*args, **kwargs)
            if not log.is_step:
                raise Unmodelled(caveats.OWN_STEP)
            log.end_model()
            log.begin("backward")
            backward(*args, **kwargs)
            return log.begin("update")

        with mock.patch.object(torch.autograd, "backward", in_its_phase):
            run_own_step(workload, batch, optimizers, self._job)
        if log.is_step:
            raise Unmodelled(caveats.OWN_STEP)

    def _caveats_of(self, model: nn.Module, segments: Sequence[Segment]) -> Iterator[str]:
        yield from self._caveats
        yield from caveats.of_operators(
            [x for segment in segments for x in segment.forward],
            self._is_gpu,
            self._job.train.precision,
        )
        if any(type(each).__name__ == "OptimizedModule" for each in model.modules()):
            yield caveats.OWN_COMPILATION


def _refuse_triton(name: str) -> None:
    raise Unmodelled(caveats.triton(name))


def _axes(mesh: Mesh) -> dict[tuple[int, ...], str]:
    meshes = {"ep": mesh.expert, "cp": mesh.context, "tp": mesh.tensor}
    groups = {axis: each.get_group() for axis, each in meshes.items() if each}
    return {tuple(dist.get_process_group_ranks(group)): axis for axis, group in groups.items()}


@contextmanager
def _keeping_torch_settings() -> Iterator[None]:
    """Building a workload seeds torch and sets its precision, and this may be a user's process."""
    matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    # Libraries say which GPU kernels this machine lacks, and torch logs errors that it raises.
    disabled, states = logging.root.manager.disable, (random.getstate(), np.random.get_state())
    logging.disable(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(disabled)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = convolution
