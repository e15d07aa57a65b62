"""A process of a measured script that has imported torch. Its first step makes it a rank."""

import faulthandler
import fcntl
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from multiprocessing import Pipe
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

import torch
import torch.distributed as dist

from expbench.compat.allocator import record_cuda_history_from_the_start
from expbench.config.schema import Job
from expbench.launch.flight_recorder import serve_collectives
from expbench.launch.heartbeat import STACK_SIGNAL
from expbench.launch.peers import Peers
from expbench.launch.raised import raised
from expbench.measure.out_of_memory import (
    LIGHTNING_STRATEGIES,
    MemoryExplainer,
    before_exit_in_a_handler,
    before_lightnings_teardown,
)
from expbench.script.imports import after_import
from expbench.script.isolation.sharing import NodeExchange, exchange_at_barriers
from expbench.script.link import AgentLink, Identity, Setup, Shared
from expbench.script.observer import Observer
from expbench.script.observer.records import StepRecord
from expbench.script.observer.updates import UNSEPARABLE

if TYPE_CHECKING:
    from expbench.script.checking.probing import Prober
    from expbench.script.rank import Measurement

_F_SETSIG = 10  # linux/fcntl.h
_NO_STEP_INTERVAL_S = 1.0
current: "ObservedProcess | None" = None


def observe(folder: str, setup: Setup) -> None:
    global current
    current = ObservedProcess(folder, setup)


class ObservedProcess:
    def __init__(self, folder: str, setup: Setup) -> None:
        self._folder, self._setup, job = folder, setup, setup.job
        self._measurement: Measurement | None = None
        self._link: AgentLink | None = None
        self._no_step_at = 0.0  # when that was last reported
        self._observer = Observer(self._step_ended, self._no_step)
        self._prober: Prober | None = None
        if job.is_probed:
            from expbench.script.checking.probing import prepare_process

            self._prober = prepare_process(job, setup.request, self._observer)
        self._connect()
        self._share_activity()
        os.register_at_fork(after_in_child=self._disconnect)
        self._print_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._explainer = MemoryExplainer()
        self._observer.events.before_first_forward = self._explainer.lines.start
        before_exit_in_a_handler(self._explain)
        for name in LIGHTNING_STRATEGIES:
            after_import(name, partial(before_lightnings_teardown, self._explain))
        if job.profiler.memory and job.device == "cuda":  # a failure then has a timeline too
            record_cuda_history_from_the_start()
        if len(setup.first_ranks) > 1:
            exchange_at_barriers(self._node_exchange, job.processes, lambda: not self._measurement)

    @property
    def agent(self) -> AgentLink:
        return self._link or self._connect()

    def report(
        self, error: BaseException, print_it: Callable[[], object], is_fatal: bool = True
    ) -> None:
        """The agent quotes what the script printed before its traceback."""
        self._explain(error)
        flush_output()
        output_end = self.agent.log_size()
        print_it()
        flush_output()
        self.agent.failed(raised(error), output_end, is_fatal)

    def _explain(self, error: BaseException) -> None:
        if snapshot := self._explainer.explain(error):
            self.agent.save_snapshot(snapshot)

    def _connect(self) -> AgentLink:
        """Also gives the agent the means to look into this process while it hangs."""
        (stacks, stack), (lifeline, held_by_agent) = os.pipe(), os.pipe()
        recorders, recorder = Pipe()
        with tempfile.TemporaryFile(dir=self._folder) as memory, recorders:
            self._shared = Shared.mapped(memory.fileno())
            sent = memory.fileno(), stacks, recorders.fileno(), held_by_agent
            self._link = AgentLink(self._folder, sent)
        os.close(stacks)
        os.close(held_by_agent)
        _die_when_closed(lifeline)
        faulthandler.register(STACK_SIGNAL, stack)
        serve_collectives(recorder)
        return self._link

    def _share_activity(self) -> None:
        """The observer checks the weights before each call of a model, until an optimizer steps."""
        events = self._observer.events
        check_weights = events.check_weights
        assert check_weights is not None

        def share_and_check() -> None:
            self._shared.calls = events.step.batches + events.step.other_calls
            self._shared.backwards = events.backwards
            check_weights()

        events.check_weights = share_and_check

    def _disconnect(self) -> None:
        """A forked child connects anew, if it ever has something to say."""
        if self._link:
            self._link.close()
        self._link = None

    def _step_ended(self, record: StepRecord) -> None:
        """Nothing is raised into the script, which might catch it and train on."""
        try:
            if self._measurement is None:
                self._observer.events.before_first_forward = None
                self._explainer.lines.stop()
                self._measurement = self._join()
            self._shared.steps += 1
            if self._measurement.advance(record):
                return
            self.agent.done()
        except Exception as error:
            self.report(error, traceback.print_exc)
        wait_to_be_killed()

    def _join(self) -> "Measurement":
        from expbench.script.rank import Measurement  # late: most processes are only launchers

        rank, job = self.agent.join(_identity())
        peers = self._peers if self._setup.store else self._connect_peers(job, rank)
        parts = self._setup, self._observer, self.agent, self._shared.heartbeat
        return Measurement(job, rank, peers, *parts, self._prober)

    @cached_property
    def _peers(self) -> Peers:
        """For a launch with an agent for each rank, whose ranks are known beforehand."""
        return self._connect_peers(self._setup.job, self._setup.rank)

    def _connect_peers(self, job: Job, rank: int) -> Peers:
        """A gloo group that torch.distributed does not know of: the default one is the script's."""
        limit = timedelta(seconds=2 * (job.cluster.startup_timeout_s + job.cluster.step_timeout_s))
        store: dist.Store
        if address := self._setup.store:
            store = dist.TCPStore(*address, is_master=False, timeout=limit)
        else:
            store = dist.FileStore(str(Path(self._folder, "store")), job.processes)
        store = dist.PrefixStore("expbench", store)
        return Peers(torch.device("cpu"), dist.ProcessGroupGloo(store, rank, job.processes, limit))

    def _node_exchange(self) -> NodeExchange:
        setup = self._setup
        layers = setup.layers, setup.isolated_at_ns
        return NodeExchange(self._peers, setup.rank, setup.first_ranks, *layers)

    def _no_step(self, reason: str) -> None:
        if time.monotonic() - self._no_step_at > _NO_STEP_INTERVAL_S:
            self._no_step_at = time.monotonic()
            self.agent.no_step(reason, is_final=reason == UNSEPARABLE)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        """A command may tolerate the failure of a process that is not a rank."""
        is_a_rank = self._measurement is not None
        self.report(error, lambda: self._print_exception(kind, error, frames), is_a_rank)
        if is_a_rank:
            wait_to_be_killed()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def wait_to_be_killed() -> NoReturn:
    """Exiting would break the connections of running peers, and run the script's last save."""
    flush_output()
    while True:
        with suppress(BaseException):  # which a signal handler of the script's may raise
            time.sleep(3600)


def _die_when_closed(pipe: int) -> None:
    """The kernel then kills this process when its agent ends, however that happens."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _identity() -> Identity:
    def number(name: str) -> int | None:
        return int(text) if (text := os.environ.get(name, "")).isdecimal() else None

    rank, world_size, on_node = map(number, ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    spans_nodes = bool(world_size and on_node and on_node < world_size)
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    return Identity(rank, world_size, spans_nodes)
