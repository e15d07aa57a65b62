"""Writing the files that nodes send back into the run directory: see engine.mirror."""

from contextlib import ExitStack
from pathlib import Path

from expbench.results.directory import RunDirectory, naming, partial_name
from expbench.results.messages import Chunk


class Delivery:
    def __init__(self, directory: RunDirectory, cleanup: ExitStack) -> None:
        self._directory, self._cleanup = directory, cleanup

    def write(self, chunk: Chunk) -> None:
        name = Path(chunk.path)
        if name.is_absolute() or ".." in name.parts:
            raise OSError(f"A node sent {chunk.path}, which lies outside the run directory")
        file = growing = self._directory.path / name
        if chunk.is_last is not None:
            growing = self._directory.path / partial_name("-".join(name.parts))
            if not growing.exists():
                self._cleanup.callback(growing.unlink, missing_ok=True)
        with naming(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            with growing.open("ab") as stream:
                stream.write(chunk.data)
            if chunk.is_last:
                growing.replace(file)
