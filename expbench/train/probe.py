"""Answers queries that need torch, as JSON, in a subprocess so that the caller never uses a GPU.

python -m expbench.train.probe QUESTION < ARGUMENTS.json
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from expbench.compat.devices import usable_devices
from expbench.config.errors import ConfigError, Conflict
from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.system.machine import die_with_parent


def accelerators() -> tuple[str | None, int]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type not in ("cuda", "xpu"):  # MPS has no collectives
        return None, 0
    return device.type, usable_devices(device.type)


def backends(factory: str | None = None) -> list[str]:
    if factory:  # a user's module may register a backend as it is imported
        with suppress(Exception):
            load_reference(factory)
    return torch.compiler.list_backends(exclude_tags=())


def model(encoded_job: str) -> dict[str, Any]:
    """Builds the model without weights, and returns config errors or whether it takes tokens."""
    from expbench.models.huggingface import parameters_on_meta
    from expbench.train.parallel.context.batches import position_argument
    from expbench.train.parallel.context.huggingface import drop_masks
    from expbench.train.parallel.expert import experts_to_split
    from expbench.train.parallel.tensor import planned_styles

    job = msgspec.json.decode(encoded_job, type=Job)
    try:
        with parameters_on_meta():
            workload = load_reference(job.model.builder)(job)
        if job.dims.tp > 1:
            planned_styles(workload, job)
        if job.dims.ep > 1:
            experts_to_split(workload.module, job)
        if job.dims.cp > 1:
            position_argument(workload.module)
            drop_masks(workload.module, workload.tokens_per_sample)
    except ConfigError as error:
        return {"conflict" if isinstance(error, Conflict) else "error": str(error)}
    except Exception:  # it may need real weights; otherwise a rank will report the error
        return {}
    return {"reads_tokens": workload.tokens_per_sample is not None}


def broadcast(message: str, host: str, port: str, rank: str, ranks: str, timeout_s: str) -> str:
    """Broadcasts rank 0's `message` to every rank of an external launcher, such as torchrun."""
    is_host = rank == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    timeout = timedelta(seconds=float(timeout_s))
    listener = None
    if is_host and host == "127.0.0.1":  # the store by itself listens on every interface
        listener = socket.create_server((host, int(port))).detach()
    shared = dist.TCPStore(host, int(port), None, is_host, timeout, master_listen_fd=listener)
    store = dist.PrefixStore(f"expbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    # Each rank counts its own calls, so that a script may run expbench more than once.
    store = dist.PrefixStore(str(store.add(f"visits/{rank}", 1)), store)
    if rank == "0":
        store.set("invitation", message)
        store.wait([f"seen/{other}" for other in range(1, int(ranks))])
        return message
    message = store.get("invitation").decode()
    store.set(f"seen/{rank}", "")
    return message


def serve(questions: Mapping[str, Callable[..., Any]]) -> None:
    die_with_parent(signal.SIGKILL)
    if len(sys.argv) == 1:
        return _serve_many(questions)
    arguments = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        answer = questions[sys.argv[1]](*arguments)
    print(json.dumps(answer))
    return None


def _serve_many(questions: Mapping[str, Callable[..., Any]]) -> None:
    """Each line is a list of a question and its arguments. One that fails is answered with null."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a user's model may print
    for question, *arguments in map(json.loads, sys.stdin):
        answer = None
        with suppress(Exception):
            answer = questions[question](*arguments)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve({question.__name__: question for question in (accelerators, backends, model, broadcast)})
