"""Answers, as JSON, what only torch knows. A process of its own, so that no other touches a GPU.

python -m expbench.engine.probe QUESTION < ARGUMENTS.json
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import msgspec
import torch

from expbench.config.errors import ConfigError, Conflict
from expbench.config.references import load_reference
from expbench.config.schema import Job


def accelerators() -> tuple[str | None, int]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type not in ("cuda", "xpu"):  # MPS has no collectives
        return None, 0
    return device.type, torch.accelerator.device_count()


def backends(factory: str | None = None) -> list[str]:
    if factory:  # a user's module may register a backend as it is imported
        with suppress(Exception):
            load_reference(factory)
    return torch.compiler.list_backends(exclude_tags=())


def model(encoded_job: str) -> dict[str, Any]:
    """What building the model, without its weights, shows."""
    from expbench.models.huggingface import parameters_on_meta
    from expbench.parallel.tensor import planned_styles

    job = msgspec.json.decode(encoded_job, type=Job)
    try:
        with parameters_on_meta():
            workload = load_reference(job.model.builder)(job)
        if job.tensor_ranks > 1:
            planned_styles(workload, job)
    except ConfigError as error:
        return {"conflict" if isinstance(error, Conflict) else "error": str(error)}
    except Exception:  # it may need real weights; if not, a rank will report it in full
        return {}
    return {"reads_tokens": workload.tokens_per_sample is not None}


_QUESTIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (accelerators, backends, model)}

if __name__ == "__main__":
    arguments = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        answer = _QUESTIONS[sys.argv[1]](*arguments)
    print(json.dumps(answer))
