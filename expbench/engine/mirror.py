"""Sending a launch's files back to the driver, so that nodes need share no file system."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from expbench.results.directory import RunDirectory
from expbench.results.messages import Chunk

_CHUNK_BYTES = 1 << 18


class Mirror:
    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._logs = directory.log_file(0).parent
        self._sent = Counter[Path]()

    def new_log_lines(self) -> Iterator[Chunk]:
        """As they come: they hold the live lines, and are all that a lost node leaves."""
        for file in self._logs.glob("*.log"):
            for data in self._unsent(file):
                yield Chunk(self._name(file), data, is_last=None)

    def everything_else(self) -> Iterator[Chunk]:
        yield from self.new_log_lines()
        for file in self._directory.path.rglob("[!.]*"):
            if file.is_file() and file.parent != self._logs and file != self._directory.job_file:
                for data in self._unsent(file):
                    yield Chunk(self._name(file), data, is_last=False)
                yield Chunk(self._name(file), b"", is_last=True)

    def _unsent(self, file: Path) -> Iterator[bytes]:
        with file.open("rb") as stream:
            stream.seek(self._sent[file])
            while data := stream.read(_CHUNK_BYTES):
                self._sent[file] += len(data)
                yield data

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self._directory.path))
