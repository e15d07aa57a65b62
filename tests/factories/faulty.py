"""Models that go wrong."""

import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import torch
from probes import calling
from torch import nn

import expbench


def _on_rank_1(batch_size, act):
    return calling(batch_size, lambda call, rank: act() if (call, rank) == (4, 1) else None)


def healthy(batch_size):
    return _on_rank_1(batch_size, lambda: None)


def raises(batch_size):
    def explode():
        raise ValueError("planted in rank one")

    return _on_rank_1(batch_size, explode)


def is_killed(batch_size):
    return _on_rank_1(batch_size, lambda: os.kill(os.getpid(), signal.SIGKILL))


def exits_quietly(batch_size):
    return _on_rank_1(batch_size, lambda: os._exit(0))


def exhausts_memory(batch_size):
    return _on_rank_1(batch_size, lambda: torch.empty(2**60, dtype=torch.uint8))


def hangs(batch_size):
    return _on_rank_1(batch_size, lambda: time.sleep(120))


def freezes(batch_size):
    return _on_rank_1(batch_size, lambda: os.kill(os.getpid(), signal.SIGSTOP))


def kills_its_runner(batch_size):
    return _on_rank_1(batch_size, lambda: os.kill(os.getppid(), signal.SIGKILL))


def lingers_once(batch_size, marker):
    """In the second launch of its first try."""
    if os.environ["RANK"] != "1":
        return healthy(batch_size)
    is_second = os.path.lexists(f"{marker}.first") and not os.path.lexists(marker)
    os.close(os.open(f"{marker}.first", os.O_CREAT))
    return lingers(batch_size, marker, linger=is_second)


def starts_slowly(batch_size):
    return calling(batch_size, lambda call, rank: time.sleep(3 if (call, rank) == (1, 1) else 0))


def lingers(batch_size, marker, linger=True):
    """Starts a child of its own, says so, and waits to be stopped."""

    def wait():
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        os.close(os.open(marker, os.O_CREAT))
        time.sleep(120)

    return _on_rank_1(batch_size, wait if linger else lambda: None)


def raises_in_factory(batch_size):
    return nn.Linear(-1, 4), torch.randn(batch_size, 4)


def returns_a_module_alone(batch_size):
    return nn.Linear(4, 4)


def takes_no_batch_size():
    return nn.Linear(4, 4), torch.randn(2, 4)


def ignores_batch_size(batch_size):
    return nn.Linear(4, 4), torch.randn(3, 4)


def hides_rows_in_an_object(batch_size):
    x = torch.randn(batch_size, 4)
    return nn.Linear(4, 4), (x, SimpleNamespace(mask=x))


def hides_rows_in_an_array(batch_size):
    x = torch.randn(batch_size, 4)
    return nn.Linear(4, 4), (x, x.numpy())


def has_unused_parameters(batch_size):
    model, inputs = healthy(batch_size)
    model.spare = nn.Linear(4, 4)
    return model, inputs


def forgets_a_weight(batch_size):
    with torch.device("meta"):
        model = nn.Linear(4, 4)
        model.extra = nn.Parameter(torch.empty(4))
    return expbench.Workload(model, lambda size, generator: (torch.randn(size, 4), None))


def forgets_a_mask(batch_size):
    workload = forgets_a_weight(batch_size)
    del workload.module.extra
    workload.module.register_buffer("mask", torch.ones(4, dtype=torch.bool, device="meta"))
    return workload


def cannot_be_copied(batch_size):
    model, inputs = healthy(batch_size)
    model.lock = threading.Lock()
    return model, inputs
