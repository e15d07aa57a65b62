"""Building a job's model without weights, splitting it, and recording one microbatch.

What happens inside a block is the job's own code: float8, tp, cp, ep and checkpointing. Data
parallelism and pipelines only move whole pieces and their parameters, so the simulator adds them.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import loss_parallel

from expbench.compat.dispatch import is_in_backward
from expbench.compat.huggingface import masks_without_values
from expbench.compat.weightless import fake_process_group
from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.schema import Compiler, Job, Parallelism, Train
from expbench.engine import precision
from expbench.engine.build import build_batches, build_workload
from expbench.meters.meta_model import AnyGroupedProduct
from expbench.models.batches import Batch
from expbench.models.blocks import block_names
from expbench.models.experts import expert_count, expert_modules
from expbench.models.huggingface import parameters_on_meta
from expbench.models.nested import tensors_in
from expbench.models.workload import Workload, WorkloadError, call
from expbench.parallel.apply import Parallelizer
from expbench.parallel.base import DataParallel
from expbench.parallel.checkpointing import apply_checkpointing, checkpointed_blocks, is_selective
from expbench.parallel.context.batches import SplitSequences, with_weighted_loss
from expbench.parallel.context.huggingface import drop_masks
from expbench.parallel.dtypes import mixed_dtypes
from expbench.parallel.float8 import convert_to_float8, float8_layers
from expbench.parallel.mesh import Mesh, build_mesh
from expbench.parallel.parameters import full_tensor, local_part
from expbench.parallel.pipeline.trace import leaf_modules
from expbench.prediction import caveats
from expbench.prediction.events import LOSS, Piece, Recording, Unmodelled
from expbench.prediction.recording.accelerator import gpu_kernels
from expbench.prediction.recording.fusion import Pass, fuse
from expbench.prediction.recording.pieces import PieceLog
from expbench.prediction.recording.repeats import Repeats
from expbench.prediction.recording.tracer import NeedsValues, Tracer
from expbench.prediction.recording.weights import FakeWeights

_TRAIN_KEYS = "seq_len mode precision tf32 attention optimizer fused_optimizer float8_recipe"
_COMPILER_KEYS = "backend scope activation_memory_budget"


def one_microbatch(job: Job) -> Job:
    """The smallest job whose rank 0 does the same for a microbatch. Many jobs share one."""
    dims, options = job.dims, job.parallelism
    ranks = math.lcm(dims.cp * dims.tp, dims.ep)
    size, has_dtype = job.batch_size // job.microbatches, mixed_dtypes(options)[0] is not None
    parallelism = Parallelism(
        data="fsdp" if has_dtype else "ddp",
        param_dtype=options.param_dtype if has_dtype else None,
        **{axis: getattr(dims, axis) for axis in ("tp", "cp", "ep")},
        **_chosen(options, "checkpointing sequence_parallel loss_parallel"),
    )
    train = Train(
        batch_size=size,
        global_batch_size=size * ranks // (dims.cp * dims.tp),
        microbatches=1,
        **_chosen(job.train, _TRAIN_KEYS),
    )
    model, compiler = replace(job.model, pretrained=False), _chosen(job.compiler, _COMPILER_KEYS)
    return Job(
        model, parallelism, Compiler(**compiler), train=train, world_size=ranks, device=job.device
    )


def record(job: Job) -> Recording:
    """Takes the result of `one_microbatch`. Raises Conflict or Unmodelled."""
    if dist.is_initialized():
        raise ConfigError("predict uses a process group of its own: call it outside of yours.")
    with fake_process_group(job.processes), _keeping_torch_settings():
        recorder = _Recorder(job)
        try:
            try:
                return recorder.record(skips_repeats=True)
            except Exception:
                if not recorder.has_skipped:
                    raise
            return _Recorder(job).record(skips_repeats=False)
        except (ConfigError, Unmodelled):
            raise
        except NeedsValues as error:
            raise Unmodelled(caveats.needs_values(str(error))) from None
        except WorkloadError as error:
            raise Unmodelled(str(error)) from None
        except Exception as error:  # a user's model may do anything
            raise Unmodelled(caveats.failed_without_weights(error)) from error


class _Recorder:
    def __init__(self, job: Job) -> None:
        self._target, self._is_gpu = job, job.device != "cpu"
        self._job = updated(job, {"device": "cpu"})
        self._mesh = build_mesh(job.dims, torch.device("cpu"))
        self._log, self._caveats = PieceLog(), list[str]()
        self._tracer = Tracer(self._log, _axes(self._mesh), job.dims.cp if self._is_gpu else 1)
        self._tracer.is_selective = is_selective(job)
        self.has_skipped = False

    def record(self, skips_repeats: bool) -> Recording:
        job, tracer = self._job, self._tracer
        with parameters_on_meta():
            workload = build_workload(job)
        if workload.step:
            raise Unmodelled(caveats.OWN_STEP)
        model, blocks = workload.module, block_names(workload)
        compute_dtype = precision.compute_dtype(self._target, model)
        buffer_bytes = sum(each.nbytes for each in model.buffers())
        batch, workload = self._first_microbatch(workload)
        checkpointed = self._checkpointed(blocks)
        self._name_pieces(model, blocks)
        repeats = Repeats(model, blocks if skips_repeats else [], checkpointed)
        self.has_skipped = bool(repeats.templates)

        in_float8 = self._convert_to_float8(model, blocks)
        parallelizer = self._parallelizer(workload, blocks)
        parallelizer.split_layers()
        apply_checkpointing(model, checkpointed, is_selective(job))
        self._watch(model, blocks)
        repeats.watch(model, blocks)
        weights = FakeWeights(workload, job, tracer, in_float8)
        self._run(parallelizer, batch)
        update = weights.record_update(uses_foreach=self._is_gpu)

        pieces = self._log.pieces
        used = {parameter for piece in pieces for parameter in piece.parameters}
        pieces[0].parameters += [each for each in weights.parameters if each not in used]
        if job.compiler.backend == "inductor":
            self._fuse(pieces)
        return Recording(
            repeats.restore(pieces),
            update,
            batch_bytes=sum(each.nbytes for each in tensors_in(batch)),
            buffer_bytes=buffer_bytes,
            tokens_per_sample=workload.tokens_per_sample,
            compute_dtype=compute_dtype,
            knows_flops=not (tracer.opaque or tracer.is_uneven),
            caveats=list(dict.fromkeys([*self._caveats, *self._tracers_caveats()])),
        )

    def _first_microbatch(self, workload: Workload) -> tuple[Batch, Workload]:
        job, mesh = self._job, self._mesh
        # Our own batch functions also work under the tracer, where a large batch takes no memory.
        is_ours = job.model.is_built_in and job.model.builder.startswith("expbench.")
        with self._tracer if is_ours else nullcontext():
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
            return checkpointed_blocks(blocks, job)
        self._caveats.append(caveats.MEMORY_BUDGET)
        return blocks[: round((1 - budget) * len(blocks))]

    def _convert_to_float8(self, model: nn.Module, blocks: Sequence[str]) -> set[str]:
        if self._job.train.precision != "float8":
            return set()
        if not self._is_gpu:
            raise Unmodelled(caveats.EMULATED_FLOAT8)
        names = float8_layers(model, blocks, self._target)
        convert_to_float8(model, blocks, self._target)
        return names

    def _parallelizer(self, workload: Workload, blocks: list[str]) -> Parallelizer:
        job = self._job
        if job.train.precision == "float8":  # its layers are converted already
            job = updated(job, {"train.precision": "bf16"})
        return Parallelizer(workload, blocks, job, self._mesh, DataParallel(job, self._mesh), print)

    def _name_pieces(self, model: nn.Module, blocks: Sequence[str]) -> None:
        self._piece_names = [
            name
            for name, module in leaf_modules(model, blocks)
            if name in blocks or any(each.requires_grad for each in module.parameters())
        ]

    def _watch(self, model: nn.Module, blocks: Sequence[str]) -> None:
        calls, inside = Counter[str](), list[str]()

        def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            if not (inside or is_in_backward()):
                calls[name] += 1
                inputs = (x for x in tensors_in((args, kwargs)) if x.requires_grad)
                received = sum(x.numel() * x.element_size() for x in map(_local, inputs))
                label = f"{name}@{calls[name]}" if calls[name] > 1 else name
                self._log.begin_piece(label, name in blocks, received)
            inside.append(name)

        for name in self._piece_names:
            module = model.get_submodule(name)
            module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            module.register_forward_hook(lambda *_: inside.pop() and None, always_call=True)
        for module in expert_modules(model).values():
            module.register_forward_pre_hook(partial(self._route_evenly, expert_count(module)))

    def _route_evenly(self, experts: int, module: nn.Module, args: Any) -> Any:
        if len(args) < 2 or self._tracer.knows(args[1]):
            return None
        self._caveats.append(caveats.EVEN_ROUTING)
        tokens, chosen, *others = args
        with self._tracer.unobserved():
            even = torch.arange(chosen.numel()).view(chosen.shape) % experts
        return tokens, even, *others

    def _run(self, parallelizer: Parallelizer, batch: Batch) -> None:
        job, workload, log = self._job, parallelizer.workload, self._log
        with ExitStack() as contexts:
            contexts.enter_context(torch.compiler.set_stance("force_eager"))
            contexts.enter_context(masks_without_values())
            if self._is_gpu:  # whose ring attention is one operator here
                contexts.enter_context(gpu_kernels(job.train.attention))
                parallelizer = replace(parallelizer, mesh=replace(self._mesh, context=None))
            else:
                contexts.enter_context(precision.attention_backend(job))
            contexts.enter_context(parallelizer.attention()())
            if job.dims.tp > 1 and job.parallelism.loss_parallel:
                contexts.enter_context(loss_parallel())
            if not job.model.is_built_in and expert_modules(workload.module):
                contexts.enter_context(AnyGroupedProduct())
            with self._tracer:
                log.begin("forward")
                with precision.autocast(job):
                    loss = full_tensor(workload.loss_of(*self._outputs(workload, batch)))
                if job.train.mode != "forward":
                    log.begin("backward")
                    loss.backward()
                del loss
                log.begin(None)

    def _outputs(self, workload: Workload, batch: Batch) -> tuple[Any, Any]:
        output = call(workload.module, batch.inputs)
        self._log.pieces[-1].name = self._log.pieces[-1].name or "model"
        self._log.begin_piece(LOSS, False, 0)
        return output, batch.targets

    def _fuse(self, pieces: Sequence[Piece]) -> None:
        """The loss is computed outside the model, and so outside of what is compiled."""
        is_whole = self._job.compiler.scope == "model"
        compiled = [(x, x.is_block or (is_whole and x.name != LOSS)) for x in pieces]
        forward = [Pass(piece.forward, is_compiled, False) for piece, is_compiled in compiled]
        backward = [Pass(piece.backward, is_compiled, True) for piece, is_compiled in compiled]
        fuse([*forward, *reversed(backward)])

    def _tracers_caveats(self) -> Iterator[str]:
        if self._tracer.opaque:
            yield caveats.opaque(sorted(self._tracer.opaque))
        if self._tracer.guessed_values:
            yield caveats.READS_VALUES


def _chosen(settings: object, names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names.split()}


def _local(tensor: Tensor) -> Tensor:
    return local_part(tensor) if hasattr(tensor, "to_local") else tensor


def _axes(mesh: Mesh) -> dict[tuple[int, ...], str]:
    meshes = {"ep": mesh.expert, "cp": mesh.context, "tp": mesh.tensor}
    groups = {axis: each.get_group() for axis, each in meshes.items() if each}
    return {tuple(dist.get_process_group_ranks(group)): axis for axis, group in groups.items()}


@contextmanager
def _keeping_torch_settings() -> Iterator[None]:
    """Building a workload seeds torch and sets its precision, and this may be a user's process."""
    matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    logging.disable(logging.WARNING)  # libraries say which GPU kernels this machine lacks
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(logging.NOTSET)
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = convolution
