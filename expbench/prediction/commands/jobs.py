"""A script's recording, and the job that would train a built-in model in the same way."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from expbench.config.errors import Conflict
from expbench.config.hardware import Profile
from expbench.config.keys import updated
from expbench.config.schema import Cluster, Compiler, Job, Parallelism, Train
from expbench.config.script_keys import CHANGE_OF, value_of
from expbench.prediction import caveats
from expbench.prediction.commands import what_if
from expbench.prediction.commands.records import (
    RECORDED_CHANGES,
    Gpu,
    Recorded,
    Request,
    ScriptSetup,
)
from expbench.prediction.commands.running import record_script
from expbench.prediction.events import Recording, Unmodelled
from expbench.prediction.recording.fusion import fuse_segments

_DDP_OPTIONS = tuple(f"parallelism.{x}" for x in ("bucket_cap_mb", "bucket_views", "comm_hook"))
_THREADS, _CHECKPOINTING = "cluster.threads_per_rank", "parallelism.checkpointing"
_AMPERE, _HOPPER = (8, 0), (9, 0)


class Simulated(NamedTuple):
    job: Job
    recording: Recording
    setup: ScriptSetup


class Scripts:
    """Keeps its recordings, since each takes a run of the script."""

    def __init__(self) -> None:
        self._recorded: dict[str, Recorded | Unmodelled] = {}

    def untouched(self, job: Job, profile: Profile) -> Recorded:
        return self._record(job, profile, [])

    def simulated(self, job: Job, profile: Profile) -> Simulated:
        """Raises Conflict for a key that cannot act on the script, or Unmodelled.

        Two keys that no script takes stand for edits to it: see `what_if`. So does checkpointing
        that is not among the script's changes.
        """
        found = self.untouched(job, profile)
        if job.processes > 1 and found.setup.world_size != job.processes:
            raise Conflict(
                f"The script starts {found.setup.world_size} ranks of its own, whatever world_size="
                f"{job.processes} says: pass it its own options for the number of ranks."
            )
        changes = [key for key in job.script.changes if not _is_as_found(key, job, found.setup)]
        for key in changes:
            if reason := _obstacle(key, job, found):
                raise Conflict(f"{key}={value_of(job, key)} cannot act on this script: {reason}.")
        if job.parallelism.checkpointing and _CHECKPOINTING not in job.script.changes:
            changes.append(_CHECKPOINTING)
        if recorded_changes := [key for key in changes if key in RECORDED_CHANGES]:
            found = self._record(job, profile, recorded_changes)
        if job.train.loss_chunks > 1:
            found = what_if.with_chunked_loss(found, job.train.loss_chunks)
        if (parts := job.train.microbatches or 1) > 1:
            found = what_if.with_smaller_microbatches(found, parts)
        like = _on_nodes(_job_like(job, found.setup, changes), found.setup, profile)
        return Simulated(like, _recording_for(like, found), found.setup)

    def _record(self, job: Job, profile: Profile, changes: list[str]) -> Recorded:
        values = {key: attrgetter(key)(job) for key in changes}
        plain = Job(
            script=replace(job.script, changes=changes),
            cluster=Cluster(startup_timeout_s=job.cluster.startup_timeout_s),
            env=job.env,
            world_size=job.processes,
        )
        per_node = job.cluster.ranks_per_node or profile.gpus_per_node
        request = Request(updated(plain, values), _gpu(profile), per_node)
        if (key := repr(request)) not in self._recorded:
            try:
                self._recorded[key] = record_script(request)
            except Unmodelled as error:
                self._recorded[key] = error
        if isinstance(found := self._recorded[key], Exception):
            raise found
        return found


def _gpu(profile: Profile) -> Gpu | None:
    if profile.is_cpu:
        return None
    capability = _HOPPER if "float8" in profile.tflops else _AMPERE
    name, memory_bytes = profile.device_name or profile.name, round(profile.memory_gib * 2**30)
    return Gpu(name, memory_bytes, capability, has_tf32="tf32" in profile.tflops)


def _is_as_found(key: str, job: Job, setup: ScriptSetup) -> bool:
    value = value_of(job, key)
    if key == "parallelism.checkpointing":
        return value == int(setup.recomputes)
    if key == "parallelism":
        return value == setup.settings["parallelism.data"].replace("fsdp1", "fsdp")
    if key == "compiler":
        is_plain = job.compiler == Compiler(job.compiler.name, job.compiler.backend)
        return is_plain and job.compiler.backend == setup.settings.get("compiler.backend")
    return key in setup.settings and value == setup.settings[key]


def hides_blocks(job: Job, setup: ScriptSetup) -> bool:
    """Whether the script's blocks can be checkpointed only by editing it."""
    is_compiled_whole = job.compiler.backend is not None and job.compiler.scope == "model"
    return is_compiled_whole or "compiler.backend" in setup.settings


def _obstacle(key: str, job: Job, found: Recorded) -> str | None:
    """As for a script that is measured."""
    setup, segments, value = found.setup, found.recording.segments, value_of(job, key)
    strategy, precision = (setup.settings[x] for x in ("parallelism.data", "train.precision"))
    if key == "parallelism" or key in _DDP_OPTIONS:
        if strategy == "none":
            return "it does not use DistributedDataParallel"
        if strategy != "ddp" and (key == "parallelism" or strategy != "zero1"):
            return f"it uses {strategy} itself"
        if key != "parallelism" and job.parallelism.name == "fsdp":
            return "parallelism=fsdp replaces its DistributedDataParallel"
    elif key == "parallelism.checkpointing" and value:
        if setup.recomputes:
            return "it chooses what to checkpoint itself"
        if hides_blocks(job, setup):
            return "a model that is compiled whole hides its blocks: use compiler.scope=blocks"
        if not any(segment.is_block for segment in segments):
            return "its model has no repeated blocks"
        if setup.has_batch_norm:
            return "recomputing a BatchNorm would update its running statistics twice"
    elif key == "train.precision":
        if value not in ("fp32", "bf16"):
            return f"{value} takes changes to its own training loop: use bf16"
        trained = (x for segment in segments for x in segment.parameters if x.trains)
        if {each.used_itemsize for each in trained} == {2}:
            return "its weights have 16 bits"
        if value == "bf16" and precision != "fp32":
            return f"it computes in {precision}"
    elif key == "train.fused_optimizer" and value and not setup.can_fuse_optimizer:
        return "its optimizer has no fused kernel"
    elif key == "compiler" and job.compiler.backend and "compiler.backend" in setup.settings:
        return "it calls torch.compile itself, with options of its own"
    return None


def _job_like(job: Job, setup: ScriptSetup, changes: list[str]) -> Job:
    script, samples = job.script, setup.samples and setup.samples * setup.microbatches
    stated = script.samples_per_rank or (script.samples_per_step or 0) / setup.world_size
    batch = max(1, round(stated or samples or 1))
    train = Train(batch, batch * setup.world_size, microbatches=setup.microbatches)
    like = replace(
        job,
        task="train",
        world_size=setup.world_size,
        parallelism=Parallelism(name="script"),
        compiler=Compiler(),
        train=train,
    )
    like = updated(like, setup.settings)
    return updated(like, dict(_changed_settings(job, changes)))


def _on_nodes(job: Job, setup: ScriptSetup, profile: Profile) -> Job:
    """A launcher in the command chooses the ranks on a node, and gives each of several a thread."""
    if not profile.is_cpu and setup.ranks_per_node > profile.gpus_per_node:
        raise Conflict(
            f"The command starts {setup.ranks_per_node} ranks on a node, and hardware="
            f"{profile.name} has {profile.gpus_per_node} GPUs: set hardware.gpus_per_node."
        )
    threads = job.cluster.threads_per_rank or profile.threads or 1
    if job.script.is_started_once and setup.world_size > 1 and _THREADS not in job.script.changes:
        threads = 1
    return updated(job, {"cluster.ranks_per_node": setup.ranks_per_node, _THREADS: threads})


def _changed_settings(job: Job, changes: list[str]) -> Iterator[tuple[str, object]]:
    for key, change in CHANGE_OF.items():
        if change in changes and change not in (*RECORDED_CHANGES, "parallelism") and "." in key:
            yield key, attrgetter(key)(job)
    if "parallelism" in changes:
        yield "parallelism.data", job.parallelism.name


def _recording_for(job: Job, found: Recorded) -> Recording:
    recording, setup = found.recording, found.setup
    if job.compiler.backend == "inductor":
        recording = replace(recording, segments=copy.deepcopy(recording.segments))
        fuse_segments(recording.segments, is_whole=job.compiler.scope == "model")
    if job.parallelism.shards_parameters and setup.settings["parallelism.data"] == "ddp":
        skips_sync = setup.microbatches > 1 and not recording.syncs_every_microbatch
        recording = replace(recording, skips_sync=skips_sync, syncs_every_microbatch=False)
    events = [event for segment in recording.segments for event in segment.forward]
    notes = caveats.of_operators(events, job.device != "cpu", job.train.precision)
    tokens = setup.tokens and setup.tokens * setup.microbatches / job.batch_size
    return replace(
        recording,
        tokens_per_sample=job.script.tokens_per_sample or tokens,
        caveats=[*recording.caveats, *notes],
    )
