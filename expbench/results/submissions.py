"""What has been submitted to Slurm and not yet seen to end: a file for each, in the root."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from expbench.results.directory import read_if_present, write_json
from expbench.results.manifest import Root


@dataclass
class Submission:
    """Written before sbatch is called. A batch job whose record is gone does nothing."""

    folders: list[str]  # of its jobs, as in the manifest
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    slurm_job: str | None = None

    @classmethod
    def read(cls, root: Root, token: str) -> "Submission | None":
        return read_if_present(root.path / "slurm" / f"{token}.json", cls)

    @classmethod
    def all_in(cls, root: Root) -> list["Submission"]:
        found = (cls.read(root, file.stem) for file in root.path.glob("slurm/[!.]*.json"))
        return [submission for submission in found if submission]

    def script(self, root: Root) -> Path:
        home = root.path / self.folders[0] if len(self.folders) == 1 else root.path
        return home / "slurm" / f"{self.token}.sbatch"

    def log(self, root: Root) -> Path:
        return self.script(root).with_suffix(".log")

    def write(self, root: Root) -> None:
        write_json(self._file(root), self)

    def remove(self, root: Root) -> None:
        self._file(root).unlink(missing_ok=True)

    def _file(self, root: Root) -> Path:
        return root.path / "slurm" / f"{self.token}.json"
