"""One launch, as the driver leads it: the conversation of results.messages, with every node."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from expbench.clusters.blame import blame_hang
from expbench.clusters.delivery import Delivery
from expbench.clusters.node import Inbox, Letter, Node
from expbench.config.errors import ConfigError
from expbench.config.network import LOOPBACK
from expbench.config.resolve import threads_for
from expbench.config.schema import Job
from expbench.results import messages
from expbench.results.directory import RunDirectory
from expbench.results.messages import Failure, Hello
from expbench.results.samples import LaunchRequest
from expbench.results.schema import Error, Status

Tick = Callable[[], None]
Reply = TypeVar("Reply")

_TICK_S = 0.5  # seldom, since waking takes a core from the ranks
_ECHO_PATIENCE_S = 3.0  # for the cause of a broken connection to be reported
_SILENCE_MARGIN_S = 8.0


@dataclass(frozen=True)
class Post:
    """A node runner, and the ranks that it is to start."""

    node: Node
    ranks: list[int]
    first_local_rank: int = 0

    @property
    def hello(self) -> Hello:
        assert self.node.hello is not None
        return self.node.hello


class NodeLost(Exception):
    def __init__(self, post: Post, status: Status, what: str) -> None:
        super().__init__(f"{post.node.name} {what}{post.node.last_words()}")
        self.failure = Failure(status, Error(post.ranks[0], str(self)), at=0.0)


class Team:
    def __init__(self, job: Job, posts: Sequence[Post], inbox: Inbox, tick: Tick) -> None:
        self._job, self._posts, self._inbox, self._tick = job, posts, inbox, tick
        self._failures: list[Failure] = []
        self._delivery: Delivery | None = None

    def assemble(self) -> None:
        """Waits until every runner has said hello, and checks that they can work together."""
        letters = self._letters(self._job.cluster.startup_timeout_s, lambda node: not node.hello)
        while not all(post.node.hello for post in self._posts):
            next(letters)
        for post in self._posts:
            if post.hello.interface is None:
                raise ConfigError(
                    f"cluster.interface={self._job.cluster.interface} is not up on "
                    f"{post.node.name}. Choose from: {', '.join(post.hello.interfaces)}."
                )
        _check_versions(self._posts)

    def launch(self, request: LaunchRequest, is_mirrored: bool) -> Failure | None:
        directory, first = RunDirectory(Path(request.directory)), self._posts[0]
        host = first.hello.interfaces[self._interface(first)]
        for post in self._posts:
            post.node.send(messages.Prepare(self._job, listen_on=host if post is first else None))
        port = self._gather(messages.Ready, self._job.cluster.startup_timeout_s)[first.node].port
        assert port is not None

        with ExitStack() as files:
            self._delivery = Delivery(directory, files)
            for post in self._posts:
                post.node.send(self._start(post, request, is_mirrored, (host, port)))
            hang = self._watch(directory)
            self._tell_all(messages.Stop())
            self._gather(messages.Ended, self._patience_s)
        return hang or min(self._failures, key=lambda f: (f.is_echo, f.at), default=None)

    @property
    def _patience_s(self) -> float:
        return self._job.cluster.step_timeout_s + _SILENCE_MARGIN_S

    def _start(
        self, post: Post, request: LaunchRequest, is_mirrored: bool, store: tuple[str, int]
    ) -> messages.Start:
        on_host = [other for other in self._posts if other.node.name == post.node.name]
        sharing = sum(
            len(other.ranks)
            for other in self._posts
            if other.hello.cpu_identity == post.hello.cpu_identity
        )
        return messages.Start(
            request=request,
            is_mirrored=is_mirrored,
            store=store,
            name=post.node.name,
            ranks=post.ranks,
            first_local_rank=post.first_local_rank,
            ranks_on_host=[rank for other in on_host for rank in other.ranks],
            ranks_on_cpus=sharing,
            threads=threads_for(self._job, sharing, post.hello.hardware),
            interface=self._interface(post),
        )

    def _interface(self, post: Post) -> str:
        """Ranks that share one address need listen on nothing but loopback."""
        addresses = {each.hello.interfaces[str(each.hello.interface)] for each in self._posts}
        if len(addresses) == 1 and not self._job.cluster.interface:
            return LOOPBACK
        return str(post.hello.interface)

    def _watch(self, directory: RunDirectory) -> Failure | None:
        """Until all are done or one has failed. Returns a hang; other failures are collected."""
        working = {post.node for post in self._posts}
        deadline = None
        for node, message in self._letters(self._patience_s, lambda _: True):
            if isinstance(message, messages.Done):
                working.discard(node)
            if not working or any(not failure.is_echo for failure in self._failures):
                break
            if self._failures:
                deadline = deadline or time.monotonic() + _ECHO_PATIENCE_S
                if time.monotonic() > deadline:
                    break
            elif isinstance(message, messages.Overdue):
                self._tell_all(messages.Dump())
                replies = self._gather(messages.Stacks, self._patience_s).values()
                stacks = {rank: text for reply in replies for rank, text in reply.by_rank.items()}
                return blame_hang(self._job, stacks, message.is_in_step, directory)
        return None

    def _tell_all(self, message: messages.Message) -> None:
        for post in self._posts:
            post.node.send(message)

    def _gather(self, kind: type[Reply], patience_s: float) -> dict[Node, Reply]:
        replies: dict[Node, Reply] = {}
        letters = self._letters(patience_s, lambda node: node not in replies)
        while len(replies) < len(self._posts):
            node, message = next(letters)
            if isinstance(message, kind):
                replies[node] = message
        return replies

    def _letters(self, patience_s: float, is_awaited: Callable[[Node], bool]) -> Iterator[Letter]:
        """Without end. Raises NodeLost if a line closes, or an awaited node says nothing."""
        posts = {post.node: post for post in self._posts}
        silence = dict.fromkeys(posts, 0.0)
        ticked = time.monotonic()
        while True:
            if (elapsed := time.monotonic() - ticked) >= _TICK_S:
                ticked += elapsed
                self._tick()
                for node in filter(is_awaited, posts):
                    silence[node] += min(elapsed, 2 * _TICK_S)  # we may have been suspended
                    if silence[node] > patience_s:
                        raise NodeLost(posts[node], "timeout", f"was silent for {patience_s:g} s.")
            try:
                node, message = letter = self._inbox.get(timeout=_TICK_S)
            except queue.Empty:
                continue
            if node not in posts:
                continue
            if message is None:
                what = "was lost, with its ranks." if node.hello else "could not start expbench."
                raise NodeLost(posts[node], "failed", what)
            silence[node] = 0.0
            if isinstance(message, Failure):
                self._failures.append(message)
            elif isinstance(message, messages.Chunk) and self._delivery:
                self._delivery.write(message)
            yield letter


def _check_versions(posts: Sequence[Post]) -> None:
    def version(post: Post, package: str) -> str:
        whole = post.hello.versions.get(package, "none")
        return whole.rpartition(".")[0] if package == "python" else whole

    ours = metadata.version("expbench")
    for package in ("expbench", "python", "torch", "transformers"):
        found = {post.node.name: version(post, package) for post in posts}
        found |= {"this machine": ours} if package == "expbench" else {}
        if len(set(found.values())) > 1:
            listing = ", ".join(f"{number} on {name}" for name, number in found.items())
            raise ConfigError(
                f"The versions of {package} differ: {listing}. Install the same one everywhere, "
                "or choose an environment with cluster.setup."
            )
