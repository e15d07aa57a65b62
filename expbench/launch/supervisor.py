"""The driver's side of launch.protocol: taking every node's runner through one launch."""

import queue
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from expbench.config.errors import ConfigError
from expbench.config.resolve import threads_for
from expbench.config.revision import repository
from expbench.config.schema import Job
from expbench.diagnose.hangs.rule import diagnose_mismatch
from expbench.launch import protocol
from expbench.launch.checkout import pack
from expbench.launch.connection import Inbox, NodeMessage, RunnerConnection
from expbench.launch.hangs import collectives_by_rank, describe_hang
from expbench.launch.open_files import check_open_files
from expbench.launch.protocol import Failure, NodeInfo
from expbench.launch.transfer import FileReceiver
from expbench.results.directory import RunDirectory
from expbench.results.records import LaunchRequest
from expbench.results.schema import Error, Status
from expbench.system.network import LOOPBACK

Reply = TypeVar("Reply")
# A launch in progress. It yields whenever its ranks await a turn, and is sent the number of steps
# to run. It returns the failure that caused any others, or None if it succeeded.
Turns = Generator[protocol.AwaitingTurn, int, Failure | None]

_TICK_S = 0.5  # infrequent, since waking up takes a core from the ranks
_ROOT_CAUSE_TIMEOUT_S = 3.0  # after a broken connection, for the rank that caused it to report
_SILENCE_MARGIN_S = 8.0


class LaunchObserver:
    """Callbacks for the events of a launch. A callback may raise to abort the launch."""

    def tick(self) -> None:
        """Called about twice a second."""

    def on_progress(self, progress: protocol.StepProgress) -> None:
        """Called for each progress report of rank 0."""

    def on_notice(self, text: str) -> None:
        """Called if a launch has something to tell the user."""

    def is_overdue(self) -> bool:
        """If true, the launch's ranks are stopped, and its runners stay alive."""
        return False


@dataclass(frozen=True)
class NodeAssignment:
    """A node runner, and the ranks that it is to start."""

    node: RunnerConnection
    ranks: list[int]
    first_local_rank: int = 0

    @property
    def info(self) -> NodeInfo:
        assert self.node.info is not None
        return self.node.info


class NodeLost(Exception):
    def __init__(self, assignment: NodeAssignment, status: Status, what: str) -> None:
        super().__init__(f"{assignment.node.name} {what}{assignment.node.recent_output()}")
        self.failure = Failure(status, Error(assignment.ranks[0], str(self)), at=0.0)


class LaunchSupervisor:
    def __init__(
        self,
        job: Job,
        assignments: Sequence[NodeAssignment],
        inbox: Inbox,
        observer: LaunchObserver,
    ) -> None:
        self._job, self._assignments = job, assignments
        self._inbox, self._observer = inbox, observer
        self._failures: list[Failure] = []
        self._receiver: FileReceiver | None = None

    def check_nodes(self) -> None:
        """Waits for every runner's NodeInfo, and checks that the nodes can work together."""
        messages = self._messages(self._job.cluster.startup_timeout_s, lambda node: not node.info)
        while not all(assignment.node.info for assignment in self._assignments):
            next(messages)
        for assignment in self._assignments:
            if assignment.info.interface is None:
                raise ConfigError(
                    f"cluster.interface={self._job.cluster.interface} is not up on "
                    f"{assignment.node.name}. Choose from: {', '.join(assignment.info.interfaces)}."
                )
            limit, ranks = assignment.info.open_files, len(assignment.ranks)
            check_open_files(assignment.node.name, limit, ranks, self._job.processes)
        _check_versions(self._assignments)

    def preload(self, rank_module: str) -> None:
        self._broadcast(protocol.Preload(self._job, rank_module))

    def launch(self, request: LaunchRequest, sends_files: bool) -> Turns:
        if self._observer.is_overdue():
            return _overdue()
        directory, first = RunDirectory(Path(request.directory)), self._assignments[0]
        host = first.info.interfaces[self._interface(first)]
        for assignment in self._assignments:
            self._prepare(assignment.node, request, host if assignment is first else None)
        port = self._gather(protocol.Ready, self._job.cluster.startup_timeout_s)[first.node].port
        assert port is not None

        with ExitStack() as files:
            self._receiver = FileReceiver(directory, files)
            for assignment in self._assignments:
                assignment.node.send(self._start(assignment, request, sends_files, (host, port)))
            hang = yield from self._watch()
            stacks = self._stacks() if hang or self._may_be_mismatch() else []
            self._broadcast(protocol.Stop())
            self._gather(protocol.Stopped, self._timeout_s)
        if hang:
            return describe_hang(self._job, stacks, hang.is_in_step, directory)
        if mismatch := diagnose_mismatch(collectives_by_rank(stacks)):
            return Failure("failed", Error(mismatch.rank, mismatch.message), at=0.0)
        return min(self._failures, key=lambda f: (f.is_secondary, f.at), default=None)

    @property
    def _timeout_s(self) -> float:
        return self._job.cluster.step_timeout_s + _SILENCE_MARGIN_S

    def _prepare(self, node: RunnerConnection, request: LaunchRequest, host: str | None) -> None:
        job, found, archive = self._job, None, b""
        if job.revision:
            root = repository(job)
            archive = b"" if job.revision in node.revisions else pack(root, job.revision)
            node.revisions.add(job.revision)
            found = protocol.Repository(str(root), str(Path.cwd()), len(archive))
        prepare = protocol.Prepare(job, request.rank_module, host, found)
        node.send(protocol.encode(prepare) + archive)

    def _start(
        self,
        assignment: NodeAssignment,
        request: LaunchRequest,
        sends_files: bool,
        store: tuple[str, int],
    ) -> protocol.Start:
        on_host = [other for other in self._assignments if other.node.name == assignment.node.name]
        sharing = sum(
            len(other.ranks)
            for other in self._assignments
            if other.info.cpu_identity == assignment.info.cpu_identity
        )
        first_ranks = {each.node.name: each.ranks[0] for each in reversed(self._assignments)}
        return protocol.Start(
            request=request,
            sends_files=sends_files,
            store=store,
            name=assignment.node.name,
            ranks=assignment.ranks,
            first_local_rank=assignment.first_local_rank,
            ranks_on_host=[rank for other in on_host for rank in other.ranks],
            first_ranks=sorted(first_ranks.values()),
            ranks_on_cpus=sharing,
            threads=threads_for(self._job, sharing, assignment.info.hardware),
            interface=self._interface(assignment),
        )

    def _interface(self, assignment: NodeAssignment) -> str:
        """Returns the node's network interface, or loopback if all nodes have the same address."""
        addresses = {each.info.interfaces[str(each.info.interface)] for each in self._assignments}
        if len(addresses) == 1 and not self._job.cluster.interface:
            return LOOPBACK
        return str(assignment.info.interface)

    def _watch(self) -> Generator[protocol.AwaitingTurn, int, protocol.TimedOut | None]:
        """Waits until all ranks are done or one has failed.

        Returns only a hang. Other failures are collected in `_failures`.
        """
        working = {assignment.node for assignment in self._assignments}
        deadline = None
        for node, message in self._messages(self._timeout_s, lambda _: True):
            if isinstance(message, protocol.Done):
                working.discard(node)
            if working and not self._failures and self._observer.is_overdue():
                self._failures.append(_overdue())
            if not working or any(not failure.is_secondary for failure in self._failures):
                break
            if self._failures:
                deadline = deadline or time.monotonic() + _ROOT_CAUSE_TIMEOUT_S
                if time.monotonic() > deadline:
                    break
            elif isinstance(message, protocol.AwaitingTurn):
                self._broadcast(protocol.TakeTurn((yield message)))
            elif isinstance(message, protocol.TimedOut):
                return message
        return None

    def _may_be_mismatch(self) -> bool:
        """gloo aborts the first rank to receive too much, which need not be the rank at fault."""
        causes = [each for each in self._failures if not each.is_secondary] or self._failures
        return bool(causes) and all(each.may_be_mismatch for each in causes)

    def _stacks(self) -> list[protocol.Stacks]:
        self._broadcast(protocol.DumpStacks())
        return list(self._gather(protocol.Stacks, self._timeout_s).values())

    def _broadcast(self, message: protocol.ToRunner) -> None:
        for assignment in self._assignments:
            assignment.node.send(message)

    def _gather(self, kind: type[Reply], timeout_s: float) -> dict[RunnerConnection, Reply]:
        replies: dict[RunnerConnection, Reply] = {}
        messages = self._messages(timeout_s, lambda node: node not in replies)
        while len(replies) < len(self._assignments):
            node, message = next(messages)
            if isinstance(message, kind):
                replies[node] = message
        return replies

    def _messages(
        self, timeout_s: float, is_awaited: Callable[[RunnerConnection], bool]
    ) -> Iterator[NodeMessage]:
        """Yields the nodes' messages indefinitely.

        Raises NodeLost if a connection closes, or an awaited node sends nothing for `timeout_s`.
        """
        by_node = {assignment.node: assignment for assignment in self._assignments}
        silence = dict.fromkeys(by_node, 0.0)
        last_tick = time.monotonic()
        while True:
            if (elapsed := time.monotonic() - last_tick) >= _TICK_S:
                last_tick += elapsed
                self._observer.tick()
                for node in filter(is_awaited, by_node):
                    silence[node] += min(elapsed, 2 * _TICK_S)  # we may have been suspended
                    if silence[node] > timeout_s:
                        raise NodeLost(by_node[node], "timeout", f"was silent for {timeout_s:g} s.")
            try:
                node, message = received = self._inbox.get(timeout=_TICK_S)
            except queue.Empty:
                continue
            if node not in by_node:
                continue
            if message is None:
                what = "was lost, with its ranks." if node.info else "could not start expbench."
                raise NodeLost(by_node[node], "failed", what)
            silence[node] = 0.0
            if isinstance(message, Failure):
                self._failures.append(message)
            elif isinstance(message, protocol.StepProgress):
                self._observer.on_progress(message)
            elif isinstance(message, protocol.Notice):
                self._observer.on_notice(message.text)
            elif isinstance(message, protocol.FileChunk) and self._receiver:
                self._receiver.write(message)
            yield received


def _overdue() -> Failure:
    return Failure("cancelled", Error(None, "It was stopped, to keep to budget_s."), time.time())


def _check_versions(assignments: Sequence[NodeAssignment]) -> None:
    def version(assignment: NodeAssignment, package: str) -> str:
        full_version = assignment.info.versions.get(package, "none")
        return full_version.rpartition(".")[0] if package == "python" else full_version

    driver_version = metadata.version("expbench")
    for package in ("expbench", "python", "torch", "transformers"):
        found = {assignment.node.name: version(assignment, package) for assignment in assignments}
        if package == "expbench":
            found["this machine"] = driver_version
        if len(set(found.values())) > 1:
            listing = ", ".join(f"{number} on {name}" for name, number in found.items())
            raise ConfigError(
                f"The versions of {package} differ: {listing}. Install the same one everywhere, "
                "or choose an environment with cluster.setup or cluster.python."
            )
