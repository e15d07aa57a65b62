"""What is shown while jobs run: a bar on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from expbench.report.units import counted, figure
from expbench.report.wording import (
    describe_error,
    describe_job,
    describe_place,
    describe_verification,
)
from expbench.results.collection import label, varying_keys
from expbench.results.directory import RunDirectory
from expbench.results.samples import LIVE_PREFIX, Launch
from expbench.results.schema import Result


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._jobs: list[Result] = []
        self._keys: list[str] = []
        self._done = self._total = 0
        self._launch: Launch = 0
        self._label = self._live_line = ""
        self._log = _LogTail(None)
        self._show_whole_log = False
        self._bar = Bar(BarColumn(), MofNCompleteColumn(), "launches", TimeElapsedColumn())
        self._task = self._bar.add_task("")
        self._live: Live | None = None

    def announce(self, jobs: Sequence[Result], directory: Path | None) -> None:
        """`directory` is None in a dry run."""
        self._jobs += jobs
        self._keys = varying_keys(self._jobs)
        running = [job for job in jobs if not job.error]
        places = ", ".join(dict.fromkeys(map(describe_place, running)))
        what = f"{counted(len(running), 'job')} on {places}"
        self.say(f"Running {what} in {directory}" if directory else f"A dry run of {what}")
        for job in jobs:
            outline = f"skipped. {job.error.message}" if job.error else describe_job(job)
            self.say(f"  {self._name(job)}: {outline}")
        for warning in dict.fromkeys(warning for job in jobs for warning in job.warnings):
            self.say(f"warning: {warning}")

    @contextmanager
    def running(self, launches: int) -> Iterator[None]:
        self._total += launches
        if self._quiet or not sys.stdout.isatty():
            yield
            return
        # No refresh thread: it would wake beside the measurement many times a second.
        with Live(console=Console(), auto_refresh=False, transient=True) as self._live:
            try:
                yield
            finally:
                self._live = None

    def launch_started(self, result: Result, directory: RunDirectory, launch: Launch) -> None:
        config, self._launch = result.config, launch
        which = "verification" if launch == "verify" else f"launch {launch + 1}/{config['repeats']}"
        self._label = f"{self._name(result)}, {which}" if len(self._jobs) > 1 else which
        self._live_line = ""
        self._log = _LogTail(directory.log_file(0))
        wants_log = config["verbose"] or config["compiler"]["backend"] == "print"
        self._show_whole_log = wants_log and self._launch == 0
        self._draw()

    def tick(self) -> None:
        for line in self._log.new_lines():
            if line.startswith(LIVE_PREFIX):
                self._live_line = line.removeprefix(LIVE_PREFIX)
                if not self._live:
                    self.say(f"    {self._live_line}")
            elif self._show_whole_log:
                self.say(line)
        self._draw()

    def launch_ended(self, result: Result, directory: RunDirectory) -> None:
        self.tick()
        if result.error:
            position = -1 if self._launch == "verify" else self._launch
            self._done += result.config["repeats"] - position  # the rest will not be launched
            text = f"{self._label}: {describe_error(result, directory)}"
            self.say(f"[{self._done}/{self._total}] {text}", is_error=True)
            return
        self._done += 1
        if not self._live:
            if self._launch == "verify":
                outcome = describe_verification(result)
            elif result.launches:
                outcome = f"{figure(median(result.launches[-1].step_ms))} ms a step"
            else:
                outcome = "done"
            self.say(f"[{self._done}/{self._total}] {self._label}: {outcome}")

    def news(self, jobs: Sequence[Result], text: str) -> None:
        """Of jobs that another driver runs."""
        self.say(f"{self._name(jobs[0]) if len(jobs) == 1 else counted(len(jobs), 'job')}: {text}")

    def job_ended(self, result: Result, directory: RunDirectory) -> None:
        if result.error:
            self.say(f"{self._name(result)}: {describe_error(result, directory)}", is_error=True)
        else:
            pace = f", {figure(result.step_ms.median)} ms a step" if result.step_ms else ""
            self.news([result], result.status + pace)

    def _name(self, result: Result) -> str:
        if len(self._jobs) == 1:
            return "job"
        settings = label(result, self._keys)
        return f"job {result.name} ({settings})" if settings else f"job {result.name}"

    def _draw(self) -> None:
        if self._live:
            self._bar.update(self._task, completed=self._done, total=self._total)
            view = Group(self._bar.get_renderable(), Text(self._label), Text(self._live_line))
            self._live.update(view, refresh=True)

    def say(self, text: str, is_error: bool = False) -> None:
        if self._live:
            self._live.console.print(Text(text, "red" if is_error else ""), soft_wrap=True)
        elif not self._quiet:
            with suppress(BrokenPipeError):  # a closed pager must not cost the sweep
                print(text, file=sys.stderr if is_error else sys.stdout, flush=True)


class _LogTail:
    """The whole lines that a log gains from now on."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._offset = file.stat().st_size if file and file.exists() else 0

    def new_lines(self) -> list[str]:
        if self._file is None or not self._file.exists():
            return []
        with self._file.open("rb") as log:
            log.seek(self._offset)
            whole, newline, _ = log.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        return whole.decode(errors="replace").splitlines()
