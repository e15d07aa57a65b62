"""What the commands that take a folder do with a watched run's."""

from expbench.config.errors import ConfigError
from expbench.diagnose.trace.reading import Reading
from expbench.report.document import Document, Lines
from expbench.report.html import write_page
from expbench.report.tensorboard import EVENT_FILE, EventFile
from expbench.report.terminal import show
from expbench.results.directory import write_atomically
from expbench.sweep.kind import Kind
from expbench.watch import live
from expbench.watch.reading.run import read_run
from expbench.watch.reading.state import last_launches, read_state
from expbench.watch.report.blocks import finding_lines
from expbench.watch.report.document import analyze_folder
from expbench.watch.report.status import status_document


class WatchKind(Kind):
    name = "watch"

    def own_status(self) -> Document:
        return status_document(read_run(self.root.path))

    def report(self, wandb_project: str | None, printed: Document | None = None) -> None:
        if wandb_project:
            raise ConfigError("A watched run cannot be sent to W&B: leave out --wandb.")
        folder = self.root.path
        document, analysis = analyze_folder(folder, Reading())
        try:
            write_page(folder / "report.html", document)
            live.update(folder)
            events = EventFile()
            events.add_text("findings", [Lines([analysis.state.message, *finding_lines(analysis)])])
            file = folder / live.TENSORBOARD / "findings" / EVENT_FILE
            write_atomically(file, events.content.getvalue())
        finally:  # print the results even if the folder is read-only
            show(printed or document)

    def check_resumable(self) -> None:
        raise ConfigError(
            f"{self.root.path} holds a watched job, which only its own command can resume: run "
            "that again, after `expbench watch --`."
        )

    def check_cancellable(self) -> None:
        run = read_run(self.root.path)
        if not (state := read_state(run)).is_live:
            raise ConfigError(f"There is nothing to cancel. {state.message}")
        how = ""
        for launch in last_launches(run)[:1]:
            job, pid = launch["slurm_job"], launch["pid"]
            how = f"`scancel {job}`" if job else f"`kill {pid}` on {launch['host']}"
            how = f", as with {how}"
        raise ConfigError(
            f"This job is only watched, and never sent a signal: stop it yourself{how}."
        )
