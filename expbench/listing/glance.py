"""A few fields of a manifest and of result.json. Skipping the rest is ten times as fast."""

from pathlib import Path

import msgspec
from msgspec import Struct

from expbench.config.text import decode_text
from expbench.results.directory import reading
from expbench.results.manifest import MANIFEST, Origin, RootDirectory


class _Entry(Struct):
    folder: str


class ManifestGlance(Struct):
    working_directory: str
    entries: list[_Entry]
    kind: str = ""
    origin: Origin | None = None


class _Environment(Struct):
    git_commit: str | None = None
    git_dirty: bool | None = None


class _Launch(Struct):
    started_at: float


class _Timing(Struct):
    mean: float


class _Parallelism(Struct):
    comms: bool = True


class _Config(Struct):
    parallelism: _Parallelism


class JobGlance(Struct):
    name: str
    status: str
    command: str = ""
    config: _Config | None = None
    environment: _Environment | None = None
    launches: list[_Launch] = msgspec.field(default_factory=list)
    step_ms: _Timing | None = None
    throughput: dict[str, float | str | None] = msgspec.field(default_factory=dict)

    @property
    def mean_ms(self) -> float | None:
        return self.step_ms.mean if self.step_ms else None

    @property
    def is_timed(self) -> bool:
        """A job without its collectives gives only a bound."""
        has_comms = self.config is not None and self.config.parallelism.comms
        return self.status == "ok" and self.step_ms is not None and has_comms

    def rate(self, unit: str) -> float | None:
        """Of `tokens` or `samples`, at the mean step, as in a sweep's table."""
        if self.mean_ms and (per_step := self.throughput.get(f"{unit}_per_step")):
            return 1000 * float(per_step) / self.mean_ms
        return float(self.throughput.get(f"{unit}_per_s") or 0) or None


def read_manifest(folder: Path) -> ManifestGlance | None:
    """None if the file is another program's: the name is a common one."""
    file = folder / MANIFEST
    with reading(file):
        if '"working_directory"' not in (text := decode_text(file.read_bytes())):
            return None
        manifest = msgspec.json.decode(text, type=ManifestGlance)
    manifest.kind = manifest.kind or RootDirectory(folder).read_kind().kind
    return manifest


def read_jobs(folder: Path, manifest: ManifestGlance) -> list[JobGlance]:
    return [_read_job(folder / entry.folder) for entry in manifest.entries]


def _read_job(folder: Path) -> JobGlance:
    file = folder / "result.json"
    try:
        return msgspec.json.decode(decode_text(file.read_bytes()), type=JobGlance)
    except FileNotFoundError:
        return JobGlance(folder.name, "pending")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return JobGlance(folder.name, "damaged")
