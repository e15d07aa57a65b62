"""The files of a watched run. The recorder writes them, so this imports only the standard library.

    watch.json              a Manifest
    launches/ID.json        a Launch, for each `expbench watch` that wrote here
    ranks/ID.steps          for each process that took a step: one STEP record after another
    ranks/ID.jsonl          that process's events, one JSON object a line (see `Event`)
    ranks/ID.alive          its latest Alive, replaced every few seconds
    ranks/ID.pickle         its tensors, as a memory snapshot, if it ran out of memory
    ranks/busy              replaced while some rank evaluates, saves or compiles for long
    ranks/exited            replaced when one of the first ranks has written its last record
    traces/NAME/*.json.gz   Chrome traces. Ranks that traced the same steps share the NAME
    hangs/ID-N.txt          faulthandler's stacks of all threads, in that process's Nth hang
    hangs/ID-N.pickle       its flight recorder's dump, as torch pickles it, if there is one
    trace_plan.json         the latest TracePlan
    recorder/               the recorder's sources
    unobserved-*.txt        why a Python process could not load the recorder

A process's ID is HOST-PID-START. One that joined a process group or ran a backward pass has
events even if it never took a step. Files are only appended to, or replaced whole. A kill may
leave a partial last record or line. Times are Unix times, by the clock of the process's host.
A `step` counts the steps of one process from 0, so it is an index into that process's records.
"""

import struct
from typing import Literal, TypedDict

MANIFEST = "watch.json"
LAUNCHES, RANKS, TRACES, HANGS = "launches", "ranks", "traces", "hangs"
BUSY, EXITED = f"{RANKS}/busy", f"{RANKS}/exited"
TRACE_PLAN, SOURCES = "trace_plan.json", "recorder"
VARIABLE = "EXPBENCH_WATCH"  # gives the recorder its Launch's id and the Settings, as JSON
FORMAT = 1
ALIVE_EVERY_S = 2.0
TRACED_RANKS = 8  # the first ranks take part in each trace

# The host's time in each phase of a step. Together they make up the step.
PHASES = (
    *("data", "forward", "backward", "optimizer"),
    *("evaluation", "checkpoint", "communication", "other"),
)

# The fields of a step's record, with their struct codes. What was not seen is NaN.
STEP_FIELDS = {
    "ended_at": "d",  # Unix time
    "step_ms": "f",  # since the previous step ended; NaN for a process's first step
    **{f"{phase}_ms": "f" for phase in PHASES},
    "gc_ms": "f",  # garbage collection, which is inside those phases
    "cpu_ms": "f",  # the training thread's CPU time, which leaves out sleeping and blocking
    "device_forward_ms": "f",  # by an accelerator's events, in the steps that were sampled
    "samples": "f",
    "tokens": "f",  # without padding
    "elements": "f",  # of the model's main inputs, with padding
    "compiles": "f",  # the frames that torch.compile compiled in this step
    "host_memory_bytes": "d",  # the resident set without mapped files, as last read
    "device_memory_bytes": "d",  # allocated, as last read
    "traced": "f",  # 1 if our profiler ran, started or saved during this step, else 0
}
STEP = struct.Struct("<" + "".join(STEP_FIELDS.values()))


class Settings(TypedDict):
    """The `watch` section of the config, which describes each key."""

    trace_steps: int
    trace_time_pct: float
    trace_disk_mb: float
    hang_s: float | None


class _ManifestOfLaterReleases(TypedDict, total=False):
    commit: str | None  # of the working directory; it ends in -dirty if that has changes


class Manifest(_ManifestOfLaterReleases):
    kind: Literal["watch"]
    format: int
    command: list[str]  # with secrets hidden
    started_at: float
    directory: str  # the working directory
    expbench: str  # its version
    job: str | None  # names the Slurm job, or the launcher's run, that may append to this folder
    settings: Settings


class _LaunchOfLaterReleases(TypedDict, total=False):
    oom_kills: int  # by the host's kernel while the command ran; they may be of other jobs


class Launch(_LaunchOfLaterReleases):
    """Inside srun there is one for each task, and a requeue adds more."""

    id: str
    host: str
    pid: int  # of the command
    started_at: float
    slurm_job: str | None
    slurm_restarts: int | None
    ended_at: float | None  # None while it runs, and for ever if its whole node was lost
    exit_status: int | None  # minus the signal, if one ended it; None if it could not be learned


class Alive(TypedDict):
    at: float
    steps: int  # that have ended
    phase: str  # what the training thread is in: one of PHASES
    progress_at: float  # when it last began or ended a phase


class TracePlan(TypedDict):
    """Ranks cannot talk, so they agree through this file on the steps that they trace."""

    name: str
    trigger: str  # as in Trace
    at: float
    first_step: int | None  # a rank that finds None chooses one
    ranks: list[int]  # that trace, besides the first few


class Event(TypedDict):
    """The fields of every event. Each subclass adds its own, and is named in EVENTS."""

    kind: str
    at: float
    step: int  # the step that was running, which is also how many had ended


class Process(Event):
    """The first event. It is repeated when more is known, and the last one holds."""

    launch: str | None  # a Launch's id
    host: str
    pid: int
    started_at: float  # of the process, so before its imports
    rank: int | None  # from its process group, else from its launcher's variables
    world_size: int | None
    local_rank: int | None
    torchrun_restarts: int | None
    slurm_restarts: int | None
    device: str | None  # as "cpu" or "cuda:0"; None before the first step
    device_name: str | None
    device_total_bytes: int | None
    host_limit_bytes: int | None  # the least of the host's memory and its cgroups' limits
    python: str
    torch: str
    parameters: int | None
    replicas: int | None  # the data-parallel ranks that DDP, FSDP or DeepSpeed declare, else 1


class Exit(Event):
    """The process is ending by itself. A signal leaves no such event."""

    phases_ms: dict[str, float]  # the time since its last step ended, by phase


class Error(Event):
    """An exception that ended the process."""

    type: str
    message: str
    traceback: str
    is_out_of_memory: bool


class Recompile(Event):
    """torch.compile compiled a function that it had compiled before."""

    function: str | None
    reason: str | None  # the guard that failed
    seconds: float | None


class Trace(Event):
    file: str  # relative to the run's folder
    first_step: int
    last_step: int
    trigger: str  # baseline, slowdown, straggler, recurring_stall or request
    is_healthy: bool  # whether these steps took their usual time, and nothing was wrong
    request: str | None  # the name of the request that it answers
    cost_s: float  # what tracing added to the job's time


class TraceSkipped(Event):
    trigger: str
    request: str | None
    reason: str  # such as the budget, or the script's own profiler


class Hang(Event):
    """No progress for much longer than usual. A rank that is stopped cannot write this.

    If the rank holds the GIL, its stacks are still saved, but the event comes late or never.
    So also list hangs/ID-*.txt: an empty one means nothing.
    """

    since: float  # the last progress
    phase: str
    stacks: str | None  # relative to the run's folder
    flight_recorder: str | None


class HangResolved(Event):
    seconds: float  # without progress


class Reason(Event):
    reason: str


EVENTS: dict[str, type] = {
    "process": Process,
    "exit": Exit,
    "error": Error,
    "recompile": Recompile,
    "trace": Trace,
    "trace_skipped": TraceSkipped,
    "hang": Hang,
    "hang_resolved": HangResolved,
    "no_step": Reason,  # it trains, but no step can be seen
    "gave_up": Reason,  # recording stopped after a fault of ours; the job goes on
}
