"""What each Python process of a predicted command runs at its start. It does not import torch."""

import gc
import os
from importlib import import_module
from pathlib import Path

from expbench.prediction.commands import records
from expbench.prediction.commands.inside.answers import Answers
from expbench.script.imports import after_import
from expbench.script.isolation.renaming import copy_where_renaming_fails
from expbench.script.trackers import keep_runs_local

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000  # a recording makes many objects and frees few
_OUTSIDE = "expbench stopped a Python that was started outside of the command that it predicts."


def start(folder: str) -> None:
    """Called by sitecustomize."""
    if not Path(folder, records.REQUEST).exists():
        print(_OUTSIDE, flush=True)
        os._exit(1)
    if os.environ.get("RANK", "0") != "0" or os.environ.get("LOCAL_RANK", "0") != "0":
        os._exit(0)  # only rank 0 runs, and it waits for no other
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    request: records.Request = records.read(Path(folder, records.REQUEST))
    keep_runs_local(Path(folder), request.job.env)
    copy_where_renaming_fails()
    answers = Answers(Path(folder))
    answers.report_exceptions()

    def prepare(torch: object) -> None:
        import_module(f"{__package__}.process").prepare(request, answers)

    after_import("torch", prepare)
