"""`expbench calibrate`: one sweep of kernels, collectives and small jobs, and its profile."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.hardware import Profile, cpu_profile
from expbench.config.hydra.compose import Composer, sweep_directory
from expbench.config.keys import parse_override, updated
from expbench.config.profiles import profile_of
from expbench.config.schema import Job
from expbench.config.text import read_text
from expbench.config.validate import hardware_profile
from expbench.hardware.curves import Curve, merged
from expbench.hardware.devices import find_device, is_same_device
from expbench.hardware.nccl_tests import Log, LogError, parse_log
from expbench.microbench.collectives import send_recv_rings
from expbench.prediction.kind import CalibrateKind, Request
from expbench.results.manifest import RootDirectory
from expbench.results.records import KernelRecord
from expbench.results.schema import Result
from expbench.sweep.command import Command, with_sweep_dir
from expbench.sweep.plan import planned_jobs
from expbench.sweep.progress import Progress

_SETTABLE = ("cluster", "hardware", "hydra", "env", "world_size", "device", "repeats", "verbose")
_CPU_SIZES = "collectives.sizes_mb=[0.001,0.016,0.125,0.5,2,8,32]"
_STEPS = "model=llama profiler=none train.warmup=3"
# A model so narrow that its step time is all host overhead.
_NARROW = "model.args={width:16,heads:2,kv_heads:2,ffn_width:32,vocab_size:64} train.seq_len=8"
_NARROW += " train.batch_size=4 train.duration_s=0.7"
_HOST_JOBS = {
    "ddp": "parallelism.comms=false",
    "fsdp": "parallelism=fsdp",
    "tp": "parallelism.tp=2",
    "pp": "parallelism.pp=2 train.microbatches=4 parallelism.split=layers",
}
_CPU_JOBS = (
    "model.args={width:192,heads:6,kv_heads:6,ffn_width:512} train.seq_len=96 train.batch_size=4",
    "model.args={width:384,heads:6,kv_heads:2,ffn_width:1024,layers:2} train.seq_len=192 "
    "train.batch_size=3",
)
_GPU_JOBS = ("model.size=1b model.args.layers=4 train.precision=bf16",)
_CPU_CACHE_MIB = 8.0  # an assumption: one rank's share of the last-level cache
_MAX_LOG_BYTES = 64 << 20  # NCCL_DEBUG=INFO makes long logs


class CalibrateCommand(Command):
    def __init__(self, composer: Composer, overrides: Sequence[str], progress: Progress) -> None:
        keys = [parse_override(each)[0] for each in overrides]
        for key in keys:
            if key.replace("/", ".").partition(".")[0] not in _SETTABLE:
                raise ConfigError(
                    f"{key} has no effect on calibrate, which runs jobs of its own: it takes "
                    "world_size, device, repeats, and the keys of cluster and hardware."
                )
        overrides = with_sweep_dir(overrides)
        super().__init__(composer, overrides, progress)
        if self.lists_several_values():
            raise ConfigError("calibrate measures one cluster: give each key one value.")
        self._given = dict(zip(keys, overrides, strict=True))
        self.base: dict[str, Any] = self._composer.job(self._master, overrides, None).job.hardware

    def measure(self, request: Request) -> None:
        self._execute(lambda: self._run_jobs(request))

    def _run_jobs(self, request: Request) -> None:
        self.kind = CalibrateKind(RootDirectory(sweep_directory(self._master)))
        jobs = [self._plan(self._overrides("task=kernels repeats=2"), 0, "kernels")]
        self._raise_if_all_skipped()
        job = jobs[0][1].job
        if self.base and (profile := hardware_profile(self.base)).device != job.device:
            raise ConfigError(
                f"hardware={profile.name} is for device={profile.device}, and these ranks would "
                f"run on {job.device}: leave hardware out."
            )
        if not job.cluster.wait:
            raise ConfigError("calibrate waits for its measurements: remove cluster.wait=false.")
        for number, (name, settings) in enumerate(_further_jobs(job), start=1):
            jobs.append(self._plan(self._overrides(settings), number, name))
        for _, planned in jobs:  # their folders' names say more than their many settings
            planned.blank = replace(planned.blank, overrides={})
        if not self._print_if_dry_run():
            self._claim("hydra.sweep.dir", ["calibrate", *self._overrides_typed])
            request.write(self.root)
            self._run(jobs)

    def _overrides(self, settings: str) -> list[str]:
        own = {parse_override(each)[0]: each for each in settings.split()}
        if self._master.cluster.name == "slurm":
            own["cluster.allocation"] = "cluster.allocation=sweep"
        given = {
            key: each
            for key, each in self._given.items()
            if not (key.startswith(("hydra", "hardware")) or (key == "world_size" and key in own))
        }
        return list((own | given).values())


def measured_profile(root: RootDirectory, request: Request) -> tuple[Profile, list[float]]:
    """Also returns predicted over measured step time, for each training job used in the fit."""
    calibration = import_module("expbench.prediction.calibration")  # it imports torch
    jobs = planned_jobs(root)
    kernels, *others = (planned.result() for planned in jobs)
    directory, ranks = jobs[0].directory, kernels.job.processes
    records = [
        record
        for launch in range(directory.launches_saved(ranks))
        for record in directory.read_records(launch, ranks, KernelRecord)
    ]
    profile = calibration.with_kernels(_described(kernels, request), records)
    profile = replace(profile, curves=[x for result in others for x in _curves(result)])
    if shares := [x.interference for x in records if x.interference is not None]:
        link = "inter" if _nodes(kernels) > 1 else "intra"
        share = min(1.0, max(0.0, median(shares)))
        profile = updated(profile, {f"{link}_node_interference": share})
    steps = [(x.job, x.step_ms.mean) for x in others if x.step_ms]
    fitted: tuple[Profile, list[float]] = calibration.with_steps(profile, steps)
    return fitted


def _described(kernels: Result, request: Request) -> Profile:
    """What is known of the hardware before anything is fitted."""
    machine, job = kernels.environment, kernels.job
    assert machine is not None
    per_node = max((len(node.ranks) for node in machine.nodes), default=job.processes)
    memory = machine.device_memory_bytes or machine.memory_bytes / per_node
    device = find_device(machine.device)
    found = {
        "memory_gib": memory / 2**30,
        "memory_gb_s": 1.0,
        "tflops": device.tflops if device else {},
    }
    profile = replace(
        hardware_profile(found | request.base),
        name=Path(request.output).stem,
        file=None,
        device=job.device,
        device_name=machine.device,
        is_calibrated=True,
        gpus_per_node=per_node,
        power_limit_w=None,  # what was measured includes it
    )
    if not profile.is_cpu:
        return profile
    return replace(cpu_profile(profile), threads=machine.threads, cache_mib=_CPU_CACHE_MIB)


def read_log(file: Path) -> Log:
    try:
        return parse_log(read_text(file, _MAX_LOG_BYTES), str(file))
    except LogError as error:
        raise ConfigError(str(error)) from None


def with_logs(profile: Profile, logs: Sequence[Log]) -> Profile:
    for log in logs:
        for device in log.devices:
            if not is_same_device(profile.device_name, device):
                own = profile_of(device)
                fix = f"use hardware={own.name}" if own else "calibrate on that GPU"
                raise ConfigError(
                    f"{log.file} was measured on {device}, and the profile is for "
                    f"{profile.device_name}: {fix}, or leave the log out."
                )
    return replace(profile, curves=merged(profile.curves, [x for log in logs for x in log.curves]))


def as_settings(profile: Profile) -> dict[str, Any]:
    """Every key that has a value, so that the file keeps its meaning if the defaults change."""

    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rounded(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(rounded, value))
        return float(f"{value:.4g}") if isinstance(value, float) else value

    settings = {each.name: getattr(profile, each.name) for each in fields(profile)}
    given = {name: x for name, x in settings.items() if x is not None and name != "file"}
    return rounded(msgspec.to_builtins(given))


def _further_jobs(job: Job) -> Iterator[tuple[str, str]]:
    is_cpu, world = job.device == "cpu", job.processes
    per_node = job.cluster.ranks_per_node or world
    sizes = _CPU_SIZES if is_cpu else ""
    for name, ranks in {"collectives": world, "collectives_in_a_node": per_node % world}.items():
        if ranks > 1:
            yield name, f"task=collectives world_size={ranks} repeats=2 {sizes}"
    # CPU ranks compete for their node's memory and caches, so a full node has to run.
    ranks = min(world, max(2, per_node // 2 * 2 if is_cpu else 2))
    steps = f"{_STEPS} world_size={ranks} cluster.threads_per_rank="
    steps += str(job.cluster.threads_per_rank or "null")
    for name, settings in _HOST_JOBS.items():
        if ranks > 1 or name in ("ddp", "fsdp"):
            yield f"host_{name}", f"{steps} {_NARROW} {settings}"
    for number, settings in enumerate(_CPU_JOBS if is_cpu else _GPU_JOBS):
        yield f"step_{number}", f"{steps} {settings} parallelism.comms=false train.duration_s=1.5"


def _nodes(result: Result) -> int:
    return max(1, len(result.environment.nodes)) if result.environment else 1


def _curves(result: Result) -> Iterator[Curve]:
    for op in dict.fromkeys(row.op for row in result.collectives):
        rows = [row for row in result.collectives if row.op == op]
        sizes, times = [row.bytes for row in rows], [row.time_us for row in rows]
        ranks, nodes = result.job.processes, _nodes(result)
        if op == "send_recv" and nodes > 1:
            rings = send_recv_rings(ranks, result.job.cluster.ranks_per_node or ranks)
            yield Curve(op, max(nodes, len(rings[0])), nodes, sizes, times, len(rings))
        else:
            yield Curve(op, ranks, nodes, sizes, times)
