"""What is shown while jobs run: a bar on a terminal, and a line now and then anywhere else."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from expbench.compare.questions import Question
from expbench.config.schema import Job
from expbench.config.secret_variables import mask_for
from expbench.launch.protocol import StepProgress
from expbench.report.fitting import fitted
from expbench.report.terminal import reader_may_leave
from expbench.results.collection import varying_keys
from expbench.results.directory import RunDirectory
from expbench.results.records import Launch
from expbench.results.schema import Result
from expbench.results.units import counted, figure, shown_path
from expbench.sweep.report import wording
from expbench.system.secrets import Mask

Item = TypeVar("Item")

_MAX_TICK_BYTES = 1 << 20
_COUNTING_INTERVAL_S = 2
_MAX_JOBS_ANNOUNCED, _MAX_SKIPPED_ANNOUNCED = 200, 4
# Between two lines of one kind in a log. The interval grows with the time that has passed.
_MIN_INTERVAL_S, _MAX_INTERVAL_S, _INTERVAL_SHARE = 15, 300, 0.25


class _Throttle:
    def __init__(self) -> None:
        self._started = self._last = time.monotonic()

    def is_due(self) -> bool:
        """If so, the next interval starts."""
        now = time.monotonic()
        interval_s = max(_MIN_INTERVAL_S, _INTERVAL_SHARE * (now - self._started))
        if now - self._last < min(interval_s, _MAX_INTERVAL_S):
            return False
        self._last = now
        return True


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.explained: set[str] = set()  # the jobs whose error has been printed
        self._jobs: list[Result] = []
        self._keys: list[str] = []
        self._own_keys: Sequence[str] | None = None
        self._done = 0
        self._total: int | None = 0  # None with repeats=auto
        self._label = self._latest_step = self._standing = ""
        self._log: _LogTail | None = None  # rank 0's log, while it is being shown
        self._bar = Bar(BarColumn(), MofNCompleteColumn(), "launches", TimeElapsedColumn())
        self._task = self._bar.add_task("", total=None)
        self._live: Live | None = None
        self._work_lines, self._standing_lines = _Throttle(), _Throttle()
        self._is_verbose = self._shows_steps = False

    def counting(self, what: str, jobs: Sequence[Item], unit: str = "jobs") -> Iterator[Item]:
        """Yields the jobs, and says how far it has got if that takes a while."""
        start, due_s = time.monotonic(), float(_COUNTING_INTERVAL_S)
        for done, job in enumerate(jobs):
            if (spent_s := time.monotonic() - start) > due_s:
                self.say(f"{what}: {done:,} of {len(jobs):,} {unit}")
                due_s = spent_s + max(_COUNTING_INTERVAL_S, spent_s / 4)
            yield job

    def announce(self, jobs: Sequence[Result], directory: Path | None) -> None:
        """Print the jobs that are about to run. `directory` is None in a dry run."""
        self._jobs += jobs
        self._keys = varying_keys(self._jobs)
        running = [job for job in jobs if not job.error]
        places = ", ".join(dict.fromkeys(map(wording.describe_place, running)))
        what = counted(len(running), "job") + (f" on {places}" if places else "")
        where = f"Running {what} in {shown_path(directory)}" if directory else None
        self.tell(where or f"A dry run of {what}")
        listed = jobs[:_MAX_JOBS_ANNOUNCED]
        if directory and len(jobs) > 2 and not any(job.config["verbose"] for job in jobs):
            listed = [*running[:1], *[job for job in jobs if job.error][:_MAX_SKIPPED_ANNOUNCED]]
        for job in listed:
            outline = f"skipped. {job.error.message}" if job.error else wording.describe_job(job)
            self.tell(f"  {self._name(job)}: {outline}")
        if more := len(jobs) - len(listed):
            self.tell(f"  and {counted(more, 'more job')}")
        for warning in dict.fromkeys(warning for job in jobs for warning in job.warnings):
            self.tell(f"warning: {warning}")

    def name_jobs_by(self, keys: Sequence[str]) -> None:
        """For jobs that are not announced. Each is named by those keys that it overrides."""
        self._own_keys = keys

    @contextmanager
    def running(self, launches: int | None) -> Iterator[None]:
        self._total = None if launches is None or self._total is None else self._total + launches
        if self._quiet or not sys.stdout.isatty():
            yield
            return
        # No refresh thread: it would wake many times a second and disturb the measurement.
        with Live(console=Console(), auto_refresh=False, transient=True) as self._live:
            try:
                yield
            finally:
                self._live = None

    def launch_started(
        self, job: Job, result: Result, directory: RunDirectory, launch: Launch
    ) -> None:
        self._label, self._latest_step = self._launch_label(result, launch), ""
        shows_log = launch == 0 and (job.verbose or job.compiler.backend == "print")
        self._log = _LogTail(directory.log_file(0), mask_for(job)) if shows_log else None
        self._is_verbose = job.verbose
        self._shows_steps = job.verbose or "train.log_every" in result.overrides
        self._draw()

    def step_done(self, progress: StepProgress) -> None:
        self._latest_step = str(progress)
        if self._live or self._log:  # the log has the same line
            return
        if self._shows_steps:
            self.say(f"    {progress}")
        elif self._work_lines.is_due():
            self.tell(f"{self._label}, {progress}")

    def tick(self) -> None:
        if self._log:
            for line in self._log.new_lines():
                self.say(line)
        self._draw()

    def launch_ended(
        self, result: Result, directory: RunDirectory, launch: Launch, launches: int
    ) -> None:
        """Report a finished launch. `launches` counts it and any that are no longer needed."""
        self.tick()
        self._done += launches
        self._total = self._total and max(self._total, self._done)  # a check may add launches
        count = f"{self._done}/{self._total}" if self._total else self._done
        prefix = f"[{count}] {self._launch_label(result, launch)}"
        if result.error:
            self._explain(prefix, result, directory)
        elif not self._live and (self._is_verbose or self._done == 1 or self._work_lines.is_due()):
            if launch == "verify" and result.verification:
                outcome = wording.describe_verification(result)
            elif result.launches and launch != "verify":
                outcome = f"{figure(fmean(result.launches[-1].step_ms))} ms per step"
            else:
                outcome = "done"
            self.tell(f"{prefix}: {outcome}")

    def unsettled(self, questions: Sequence[Question], spent_s: float) -> None:
        """Show the widest of the intervals that launching has yet to narrow."""

        def width(question: Question) -> float:
            return question.interval[1] - question.interval[0] if question.interval else math.inf

        widest = max(questions, key=width)
        first, last = widest.jobs[0], widest.jobs[-1]
        interval = "no 95% interval yet"
        if widest.interval:
            interval = f"95% interval {wording.percent_range(widest.interval)}"
        subject = f"the time of {self._name(first)}"
        if first is not last:
            subject = f"job {last.name} takes {widest.value - 1:+.1%} time against job {first.name}"
        more = f"; {len(questions) - 1} more unsettled" if len(questions) > 1 else ""
        self.standing(f"After {spent_s:.0f} s, {subject}: {interval}{more}")

    def standing(self, text: str) -> None:
        """Show the answer so far, which stays under the bar."""
        self._standing = text
        if not self._live and (self._is_verbose or self._standing_lines.is_due()):
            self.tell(text)

    def news(self, jobs: Sequence[Result], text: str) -> None:
        """Print a status update about jobs that another driver runs."""
        self.say(f"{self._name(jobs[0]) if len(jobs) == 1 else counted(len(jobs), 'job')}: {text}")

    def job_ended(self, result: Result, directory: RunDirectory) -> None:
        if result.error:
            self._explain(self._name(result), result, directory)
        else:
            step_time = f", {figure(result.step_ms.mean)} ms per step" if result.step_ms else ""
            self.news([result], result.status + step_time)

    def _explain(self, prefix: str, result: Result, directory: RunDirectory) -> None:
        self.explained.add(result.name)
        text = wording.describe_error(result, directory)
        if result.status == "oom" and self._own_keys is not None:  # a search needs no advice
            text = text.partition("\n")[0]
        elif result.status == "oom":  # the report ends with what to change
            text = wording.without_general_fix(text, result.job)
        self.say(f"{prefix}: {text}", is_error=True)

    def _name(self, result: Result) -> str:
        if self._is_alone:
            return "job"
        own = [key for key in result.overrides if key in (self._own_keys or ())]
        return f"job {wording.job_name(result, own or self._keys)}"

    def _launch_label(self, result: Result, launch: Launch) -> str:
        total = "" if result.job.is_adaptive else f"/{result.job.repeats}"
        which = "verification" if launch == "verify" else f"launch {launch + 1}{total}"
        return which if self._is_alone else f"{self._name(result)}, {which}"

    @property
    def _is_alone(self) -> bool:
        return len(self._jobs) <= 1 and self._own_keys is None

    def _draw(self) -> None:
        if self._live:
            self._bar.update(self._task, completed=self._done, total=self._total)
            lines = [self._label, self._latest_step, *filter(None, [self._standing])]
            view = Group(self._bar.get_renderable(), *map(Text, lines))
            self._live.update(view, refresh=True)

    def tell(self, sentence: str) -> None:
        self.say(fitted(sentence))

    def say(self, text: str, is_error: bool = False) -> None:
        if self._live:
            self._live.console.print(Text(text, "red" if is_error else ""), soft_wrap=True)
        elif not self._quiet:
            stream = sys.stderr if is_error else sys.stdout
            with reader_may_leave(stream):
                print(text, file=stream)


class _LogTail:
    """Follows a log file like `tail -f`, returning only complete new lines."""

    def __init__(self, file: Path, mask: Mask) -> None:
        self._file, self._mask = file, mask  # the runner may not have masked the last lines yet
        self._offset = file.stat().st_size if file.exists() else 0

    def new_lines(self) -> list[str]:
        if not self._file.exists():
            return []
        with self._file.open("rb") as log:
            log.seek(self._offset)
            new = log.read(_MAX_TICK_BYTES)
        whole, newline, _ = new.rpartition(b"\n")
        if not newline and len(new) == _MAX_TICK_BYTES:  # a line with no end
            whole = new
        self._offset += len(whole + newline)
        return self._mask.of_bytes(whole).decode(errors="replace").splitlines()
