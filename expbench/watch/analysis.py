"""The whole analysis of a watched run, from whatever its folder holds at this moment."""

from dataclasses import dataclass

from expbench.diagnose.hangs.hang import Hang
from expbench.diagnose.trace.reading import Reading
from expbench.results.memory import MemoryDiagnosis
from expbench.watch.findings.failures import record_warnings, why_no_steps
from expbench.watch.findings.hangs import Episode, diagnose_episode, find_episodes, hang_finding
from expbench.watch.findings.out_of_memory import killed_for_memory, out_of_memory, predict_command
from expbench.watch.findings.search import Search
from expbench.watch.findings.traces import add_trace, trace_folders
from expbench.watch.goodput import AttemptTime, attempt_time, goodput
from expbench.watch.history import History
from expbench.watch.reading.records import Array
from expbench.watch.reading.run import Attempt, Run
from expbench.watch.reading.state import read_state
from expbench.watch.reading.steps import JobSteps
from expbench.watch.schema import (
    AttemptSummary,
    RankSummary,
    Speed,
    Stack,
    State,
    WatchAnalysis,
    WatchFinding,
)
from expbench.watch.summary import job_speed, summarize_rank

_MAX_PAST_HANGS = 3  # of an attempt
_URGENT = ("hang", "out_of_memory", "memory_growth")


@dataclass
class _Scan:
    """What an attempt's steps show."""

    time: AttemptTime
    speed: Speed
    ranks: list[RankSummary]
    findings: list[WatchFinding]
    is_pause: Array  # for each step, whether something other than a hang explains a long wait


def analyze_run(
    run: Run, reading: Reading | None = None, reads_steps: bool = True
) -> tuple[WatchAnalysis, History]:
    """Traces are read only with a `reading`. Without `reads_steps`, only events are."""
    state, history = read_state(run), History(run)
    scans = {each: _scan(each, history) for each in run.attempts if each.steps and reads_steps}
    findings, hung = list[WatchFinding](), list[Attempt]()
    hang: Hang | None = None
    memory: MemoryDiagnosis | None = None
    stacks, warnings = list[Stack](), list(record_warnings(run))
    for attempt in run.attempts:
        scan = scans.get(attempt)
        for finding in scan.findings if scan else ():
            if reading:
                add_trace(finding, run.folder, attempt, reading)
            findings.append(finding)
        if failure := out_of_memory(attempt, _forward_share(attempt, scan)):
            findings.append(failure.finding)
            memory = failure.memory
            warnings += failure.warnings
        for episode in _hangs(run, attempt, scan):
            hang, stacks = diagnose_episode(episode, reading.workers if reading else 1)
            findings.append(hang_finding(episode, hang))
            if not episode.is_over:
                hung.append(attempt)
    findings += filter(None, [killed_for_memory(run, state)])
    if state.is_live and hung and hung[-1] is run.attempts[-1]:
        state = State("hung", "The job is hung.")
    state.message = " ".join([state.message, *why_no_steps(run, state)])
    last = next(reversed(scans.values()), None)
    analysis = WatchAnalysis(
        command=run.manifest["command"],
        state=state,
        steps=run.steps,
        world_size=run.attempts[-1].world_size if run.attempts else None,
        speed=last.speed if last else Speed(),
        goodput=goodput(run, state, {each: scan.time for each, scan in scans.items()}, hung),
        findings=sorted(findings, key=_urgency),
        hang=hang,
        stacks=stacks,
        ranks=last.ranks if last else [],
        attempts=[
            AttemptSummary(x.first_step, x.steps, x.world_size, x.missing_ranks)
            for x in run.attempts
        ],
        traces=trace_folders(run),
        warnings=warnings,
        memory=memory,
    )
    if any(finding.kind == "out_of_memory" for finding in findings):
        analysis.predict_command = predict_command(run)
    return analysis, history


def step_findings(attempt: Attempt) -> list[WatchFinding]:
    search = Search(job := JobSteps(attempt))
    for process, own in job.each_rank():
        search.add(process, own)
    return sorted(search.findings(), key=_urgency)


def _scan(attempt: Attempt, history: History) -> _Scan:
    job = JobSteps(attempt)
    search, ranks, is_usual = Search(job), [], job.is_usual
    for process, own in job.each_rank():
        search.add(process, own)
        history.add_rank(job, process, own)
        ranks.append(summarize_rank(process, own, is_usual))
    history.add_job(job)
    findings, stalled_ms = search.findings(), search.stalls.stalled_ms
    speed = job_speed(attempt, ranks, job.typical["step_ms"][is_usual])
    is_pause = (stalled_ms > 0) | (job.most["compiles"] > 0)
    for name in ("evaluation_ms", "checkpoint_ms"):
        is_pause |= job.most[name] > job.typical["step_ms"] / 2
    is_pause[0] = True  # start-up
    return _Scan(attempt_time(job, stalled_ms), speed, ranks, findings, is_pause)


def _forward_share(attempt: Attempt, scan: _Scan | None) -> float | None:
    """Of a step's time. On a GPU, the host's phases do not show that."""
    speed = scan.speed if scan and attempt.lead.is_on_cpu else Speed()
    forward_ms = speed.phases_ms.get("forward")
    return forward_ms / speed.mean_step_ms if forward_ms and speed.mean_step_ms else None


def _hangs(run: Run, attempt: Attempt, scan: _Scan | None) -> list[Episode]:
    def is_explained(episode: Episode) -> bool:
        """After the last step, a job that went on to its end was saving or evaluating."""
        return not scan or episode.step >= attempt.steps or bool(scan.is_pause[episode.step])

    episodes = find_episodes(run.folder, attempt)
    return [x for x in episodes if not (x.is_over and is_explained(x))][-_MAX_PAST_HANGS:]


def _urgency(finding: WatchFinding) -> tuple[int, float]:
    place = _URGENT.index(finding.kind) if finding.kind in _URGENT else len(_URGENT)
    return place, -(finding.lost_s or 0)
