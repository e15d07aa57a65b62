"""The driver's end of the line to one node runner: see engine.runner."""

import queue
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

import msgspec

from expbench.results import messages

_LINES_KEPT = 12
_EXIT_PATIENCE_S = 3.0


class Letter(NamedTuple):
    node: "Node"
    message: messages.Message | None  # None once the line has closed


Inbox = queue.SimpleQueue[Letter]


class Node:
    """Threads do the reading and writing, so that a stuck host cannot block the driver."""

    def __init__(self, name: str, inbox: Inbox, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.name = name
        self.hello: messages.Hello | None = None
        self._inbox = inbox
        self._outbox = queue.SimpleQueue[bytes | None]()
        self._output = deque[str](maxlen=_LINES_KEPT)
        self._reading = _in_background(self._read, reader)
        _in_background(self._write, writer)

    @property
    def is_alive(self) -> bool:
        return self._reading.is_alive()

    def send(self, message: messages.Message | bytes) -> None:
        self._outbox.put(message if isinstance(message, bytes) else messages.encode(message))

    def hang_up(self) -> None:
        """The runner takes the end of its input as the order to end its ranks and itself."""
        self._outbox.put(None)

    def finish(self, deadline: float) -> None:
        self._reading.join(max(0, deadline - time.monotonic()))

    def last_words(self) -> str:
        return "".join(f"\n  {line}" for line in list(self._output))

    def _read(self, stream: IO[bytes]) -> None:
        with suppress(OSError), stream:
            for line in stream:
                message = None
                with suppress(msgspec.DecodeError):
                    message = messages.decode(line)
                if message is None:
                    self._keep(line)
                    continue
                if isinstance(message, messages.Hello):
                    self.hello = message
                self._inbox.put(Letter(self, message))
        self._inbox.put(Letter(self, None))

    def _write(self, stream: IO[bytes]) -> None:
        with suppress(OSError), stream:
            while (data := self._outbox.get()) is not None:
                stream.write(data)
                stream.flush()
        self._input_ended()

    def _input_ended(self) -> None:
        pass

    def _keep(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip().strip("-"):
            self._output.append(text[:300])


class ProcessNode(Node):
    """A runner behind a command of ours: Python itself, ssh, mpirun or srun."""

    def __init__(
        self, name: str, inbox: Inbox, command: Sequence[str], env: Mapping[str, str] | None = None
    ) -> None:
        pipe = subprocess.PIPE
        # In a session of its own: Ctrl-C goes to the driver, which ends things in order.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        super().__init__(name, inbox, self._process.stdout, self._process.stdin)
        self._complaints = _in_background(self._keep_all, self._process.stderr)

    def finish(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_PATIENCE_S)
        self._process.kill()
        self._process.wait()

    def last_words(self) -> str:
        if not self.is_alive:
            self._complaints.join(_EXIT_PATIENCE_S)
        return super().last_words()

    def _keep_all(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._keep(line)


class SocketNode(Node):
    """A runner that someone else started, and that has called us."""

    def __init__(self, name: str, inbox: Inbox, connection: socket.socket) -> None:
        self._connection = connection
        super().__init__(name, inbox, connection.makefile("rb"), connection.makefile("wb"))

    def _input_ended(self) -> None:
        with suppress(OSError), self._connection:
            self._connection.shutdown(socket.SHUT_WR)


def _in_background(work: Callable[[IO[bytes]], None], stream: IO[bytes]) -> threading.Thread:
    thread = threading.Thread(target=work, args=(stream,), daemon=True)
    thread.start()
    return thread
