"""Ending the command, with its recording or with the reason why there is none."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary
from types import TracebackType
from typing import NoReturn

from expbench.prediction.commands import records
from expbench.prediction.commands.records import Recorded, Stopped
from expbench.prediction.events import Unmodelled
from expbench.script.checking.places import is_users
from expbench.script.startup import PACKAGE

_KILLED_WITHIN_S = 60


class Answers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def give(self, answer: Recorded | Stopped) -> NoReturn:
        """Nothing is raised into the script, which might catch it and go on to save its model."""
        records.write(self._folder / records.ANSWER, answer)
        time.sleep(_KILLED_WITHIN_S)  # by the agent. If this exited, a shell script would go on.
        os._exit(1)

    def stop(self, reason: str, is_final: bool = True) -> NoReturn:
        self.give(Stopped(reason, _place(traceback.extract_stack()), is_final=is_final))

    def note_first_step(self) -> None:
        (self._folder / records.HAS_STEPPED).touch()

    def report_exceptions(self) -> None:
        print_exception = sys.excepthook

        def report(
            kind: type[BaseException], error: BaseException, frames: TracebackType | None
        ) -> None:
            print_exception(kind, error, frames)
            if "torch" not in sys.modules:  # a command may tolerate the failure of a helper
                return
            place = _place(traceback.extract_tb(frames))
            if isinstance(error, Unmodelled):
                self.give(Stopped(str(error), place))
            first_line = next(iter(str(error).strip().splitlines()), "")
            self.give(Stopped(f"{kind.__name__}: {first_line}", place, is_error=True))

        sys.excepthook = report


def _place(stack: Sequence[FrameSummary]) -> str | None:
    """The innermost line of the user's own, and the library's line that it had led to."""
    frames = [x for x in stack if not x.filename.startswith((str(PACKAGE), "<"))]
    own = [x for x in frames if is_users(x.filename)]
    callers = [x for x in frames if "-packages/torch/" not in x.filename]
    chosen = {(x.filename, x.lineno): x.line for x in (*own[-1:], *callers[-1:])}
    lines = [f"{_short(file)}:{number}: {code}" for (file, number), code in chosen.items()]
    return "\n  which led to ".join(lines) or None


def _short(file: str) -> str:
    path = Path(file.rpartition("-packages/")[2])
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
