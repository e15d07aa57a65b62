"""Reading a job's folder, and writing its script and sbatch file."""

import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import msgspec

from expbench.config.errors import ConfigError
from expbench.config.keys import flatten, updated
from expbench.config.references import edited_files, source_file
from expbench.config.schema import Job
from expbench.config.secret_variables import MAY_HOLD_SECRETS, SecretVariables
from expbench.export import handover
from expbench.export.launch import MARK, Launch, launch_of, sbatch_text, torchrun_commands
from expbench.export.settings import exportable
from expbench.export.source import SECRET_REFERENCE, TAKEN_NAMES
from expbench.results.collection import read_folder
from expbench.results.directory import RunDirectory, write_atomically
from expbench.results.manifest import RootDirectory
from expbench.results.schema import OPEN, Result
from expbench.results.units import counted


@dataclass(frozen=True)
class Exported:
    commands: list[str]
    sbatch: Path | None
    notes: list[str]
    edits: list[str] = field(default_factory=list)  # of the user's own code, in place of the file


def export_job(folder: Path, script: Path) -> Exported:
    """Writes nothing unless all of it can be written."""
    job, result = _read(folder)
    if not job.has_workload:
        return _export_changes(job, result, script)
    job = exportable(job)
    sbatch = script.with_suffix(".sbatch") if job.cluster.name == "slurm" else None
    _check_destination(script, job)
    launch = launch_of(job, result)
    commands = torchrun_commands(job, launch, script)
    files = {sbatch: sbatch_text(job, launch, script)} if sbatch else {}

    docstring = list(_docstring(job, result, torchrun_commands(job, launch, Path(script.name))))
    writer = import_module("expbench.export.script")  # it imports torch
    files[script], notes = writer.script_text(job, launch, docstring)
    notes += [*_edits_since(result), *_notes(job, launch)]
    _write(files)
    return Exported(commands, sbatch, notes)


def _export_changes(job: Job, result: Result, speedups: Path) -> Exported:
    keys = [change.key for change in handover.exported_changes(result)]
    _check_destination(speedups, job)
    writer = import_module("expbench.export.speedups")  # it imports torch
    _write({speedups: writer.speedups_text(job, keys, handover.docstring(job, result, speedups))})
    by_import = f"put `import {speedups.stem}` before the other imports of the file that trains"
    command = handover.command_with(job, speedups)
    commands = [command, f"or {by_import}"] if command else [by_import]
    notes = [*_edits_since(result), *handover.cautions(result)]
    return Exported(commands, None, notes, list(handover.edits(result)))


def _write(files: dict[Path, str]) -> None:
    contents = {file: text.encode(errors="surrogateescape") for file, text in files.items()}
    for file, content in contents.items():  # an earlier export may have been edited since
        if file.exists() and not (file.is_file() and file.read_bytes() in (b"", content)):
            raise ConfigError(f"{file} exists: remove it, or give --output another name.")
    for file, content in contents.items():
        write_atomically(file, content)


def _read(folder: Path) -> tuple[Job, Result]:
    directory = RunDirectory(folder)
    if not directory.result_file.is_file():
        from expbench.sweep.kind import kind_of  # late, because it takes a fifth of a second

        results, _ = read_folder(folder)
        kind = kind_of(RootDirectory(folder))
        if (best := kind.best(results)) and kind.names_a_winner and kind.is_finished(results):
            return _read(folder / best.name)
        which = "the fastest is" if best else "none has finished, and the first is"
        example = shlex.quote(str(folder / (best or results[0]).name))
        raise ConfigError(f"{folder} holds a sweep: name one job's folder ({which} {example}).")
    result = directory.read_result()
    if result.status not in ("ok", "cancelled", *OPEN):
        raise ConfigError(f"The job in {folder} has status {result.status}: export one that is ok.")
    try:
        stored = flatten(directory.read_job())
    except (OSError, msgspec.DecodeError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"Cannot read {directory.job_file} ({reason}): run it again.") from None
    # The result has the values that were chosen at launch, and job.yaml the names of the secrets.
    keys = set(MAY_HOLD_SECRETS) - {"model.sizes"}
    job = updated(result.job, {key: stored[key] for key in keys})
    sizes = (job.world_size, job.train.batch_size, job.train.global_batch_size)
    if job.task == "train" and not all(isinstance(size, int) for size in sizes):
        raise ConfigError(f"The job in {folder} has no sizes yet: export it once it has run.")
    return updated(job, SecretVariables().of_job(job).stored_settings), result  # as from 0.1


def _check_destination(script: Path, job: Job) -> None:
    if script.suffix != ".py" or script.is_dir() or not script.parent.is_dir():
        raise ConfigError(f"Cannot write {script}: give --output a .py file in an existing folder.")
    if script.stem in TAKEN_NAMES:
        raise ConfigError(f"{script} would hide the module {script.stem}: choose another name.")
    model_file = source_file(job.model.factory or "") if job.model.is_custom else None
    if model_file and model_file.resolve() == script.resolve():
        raise ConfigError(f"{script} is the model's own file: give --output another name.")


def _docstring(job: Job, result: Result, commands: list[str]) -> Iterator[str]:
    ranks = counted(job.processes, f"{job.device} rank")
    yield f"Trains {job.model.label} on {ranks}, with parallelism {job.parallelism.name}."
    yield ""
    measured = "The job has not been measured."
    if result.step_ms and (environment := result.environment):
        hardware = environment.cpu if job.device == "cpu" else environment.device
        measured = f"The job's mean step took {result.step_ms.mean:.2f} ms on {hardware}."
    yield from textwrap.wrap(f"{MARK}. {measured} To run it:", 96)
    yield ""
    yield from (f"    {command}" for command in commands)


def _edits_since(result: Result) -> Iterator[str]:
    for file in edited_files(result.source_hashes):
        yield (
            f"{file} has changed since the job ran. The export uses it as it is now, which has not "
            "been measured or verified."
        )


def _notes(job: Job, launch: Launch) -> Iterator[str]:
    cluster = job.cluster
    texts = str([job.env, job.model.args, cluster.setup, cluster.srun_options])
    if secrets := sorted(set(SECRET_REFERENCE.findall(texts))):
        yield f"Secrets are not written: export {' and '.join(secrets)} before you run it."
    if cluster.name == "slurm":
        return
    if len(launch.ranks) > 1:
        yield "Run it on each node, with NODE counted from 0 and FIRST_NODE the address of node 0."
    if cluster.name != "local" and (cluster.setup or cluster.export):
        yield "cluster.setup and cluster.export are not in the script: apply them on each node."
