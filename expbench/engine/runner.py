"""The node runner: starts fresh ranks for each launch, watches them, and ends them.

    python -m expbench.engine.runner

It speaks results.messages on standard input and output. The end of the input means that the driver
is done or dead, and stops everything.
"""

import hashlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from pathlib import Path

import msgspec

from expbench.config import machine, network
from expbench.engine.crew import Crew
from expbench.engine.forking import Forker
from expbench.engine.mirror import Mirror
from expbench.results import messages
from expbench.results.directory import RunDirectory

_BEAT_S = 1.0  # seldom, since waking takes a core from the ranks


class Line:
    """Our two pipes, moved aside, where neither a library's print nor input() reaches them."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)  # unbuffered, so it can be waited on
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def fileno(self) -> int:
        return self._input.fileno()

    def receive(self) -> messages.Message:
        if (message := messages.decode(self._input.readline())) is None:
            raise EOFError
        return message

    def send(self, *outgoing: messages.Message) -> None:
        for message in outgoing:
            self._output.write(messages.encode(message))
        self._output.flush()


class Runner:
    def __init__(self, line: Line, token: str) -> None:
        self._line = line
        self._forker = Forker()
        self._prefix = f"expbench-{token}-"

    def serve(self) -> None:
        keeps_caches = False
        try:
            while isinstance(message := self._line.receive(), messages.Prepare):
                self._launch(message)
            keeps_caches = isinstance(message, messages.Leave)
        finally:
            for folder in (
                () if keeps_caches else Path(tempfile.gettempdir()).glob(self._prefix + "*")
            ):
                shutil.rmtree(folder, ignore_errors=True)

    def _launch(self, prepare: messages.Prepare) -> None:
        job, line = prepare.job, self._line
        start_method = self._forker.prepare(job)
        with ExitStack() as stack:
            # Bound here and handed over, so that no other program can take the port meanwhile.
            listener = None
            if prepare.listen_on:
                listener = stack.enter_context(socket.create_server((prepare.listen_on, 0)))
            line.send(messages.Ready(listener.getsockname()[1] if listener else None))
            if not isinstance(start := line.receive(), messages.Start):
                raise EOFError

            directory, mirror = RunDirectory(Path(start.request.directory)), None
            if start.is_mirrored:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="expbench-"))
                directory = RunDirectory(Path(scratch))
                directory.write_job(job)
                mirror = Mirror(directory)
            cache = self._compile_cache(start)
            with Crew(job, start, directory, listener, cache, start_method) as crew:
                self._watch(crew, mirror)
            for chunk in mirror.everything_else() if mirror else ():
                line.send(chunk)
        if not crew.is_done or start.request.launch in ("verify", job.repeats - 1):
            shutil.rmtree(cache, ignore_errors=True)  # launch 0 must start cold
        line.send(messages.Ended())

    def _watch(self, crew: Crew, mirror: Mirror | None) -> None:
        while True:
            ready = wait([self._line.fileno(), *crew.handles()], _BEAT_S)
            self._line.send(
                *(mirror.new_log_lines() if mirror else ()), *crew.news(), messages.Beat()
            )
            if self._line.fileno() in ready:
                if not isinstance(self._line.receive(), messages.Dump):
                    return
                self._line.send(messages.Stacks(crew.stacks()))

    def _compile_cache(self, start: messages.Start) -> Path:
        owner = os.fsencode(f"{start.request.directory} {start.ranks[0]}")
        return Path(tempfile.gettempdir(), self._prefix + hashlib.sha256(owner).hexdigest()[:16])


def _greeting() -> messages.Greeting:
    """Libraries and the loader read variables as they start, so new ones take a new process."""
    if len(sys.argv) > 1:
        return msgspec.json.decode(sys.argv[1], type=messages.Greeting)
    with open(0, "rb", buffering=0, closefd=False) as stream:
        greeting = messages.decode(stream.readline())
    if not isinstance(greeting, messages.Greeting):
        raise EOFError
    if not greeting.variables.items() <= os.environ.items():
        public = msgspec.json.encode(msgspec.structs.replace(greeting, variables={}))
        arguments = [sys.executable, *sys.orig_argv[1:], public.decode()]
        os.execve(sys.executable, arguments, os.environ | greeting.variables)
    return greeting


def _hello(greeting: messages.Greeting) -> messages.Hello:
    interfaces, interface = network.interfaces(), greeting.interface
    preferred = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface is None and greeting.toward and preferred in interfaces:
        interface = preferred
    elif interface is None:
        interface = (
            network.choose_interface(greeting.toward) if greeting.toward else network.LOOPBACK
        )
    return messages.Hello(
        versions=machine.package_versions(),
        hardware=machine.cpu_hardware(os.environ),
        cpu_identity=machine.cpu_identity(),
        interfaces=interfaces,
        interface=interface if interface in interfaces else None,
    )


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with suppress(EOFError, ConnectionError):
        greeting = _greeting()
        line = Line()
        line.send(_hello(greeting))
        Runner(line, greeting.token).serve()
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main()
