"""Choosing the jobs that `resume` runs, and which of them keep their earlier launches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.references import edited_files
from expbench.config.validate import checked_setting
from expbench.results.manifest import RootDirectory
from expbench.results.schema import FINISHED, Result
from expbench.sweep.plan import EXTENSION_KEYS, PlannedJob


def parse_changes(overrides: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for override in overrides:
        key, _, text = override.partition("=")
        if key not in EXTENSION_KEYS or not text:
            raise ConfigError(
                f"resume cannot take {override}, because earlier launches ran without it: it "
                f"takes only {', '.join(f'{each}=' for each in EXTENSION_KEYS)}."
            )
        try:
            changes[key] = checked_setting(key, yaml.safe_load(text))
        except yaml.YAMLError:
            raise ConfigError(f"{override}: give a number.") from None
    return changes


def jobs_to_resume(jobs: Sequence[PlannedJob], changes: dict[str, Any]) -> list[PlannedJob]:
    """The jobs to run, with their new settings, and marked if they are to keep their launches."""
    stored = [(planned, _stored(planned)) for planned in jobs]
    left = [planned for planned, result in stored if not result or result.status not in FINISHED]
    is_compared = any(planned.is_compared for planned in left)
    resumed = []
    for planned, result in stored:
        is_ok = result is not None and result.status == "ok"
        # With repeats=auto or `ab`, an unfinished job needs its rivals to run again too.
        if is_ok and not (changes or (is_compared and planned.is_compared)):
            continue
        if result and result.status == "skipped":
            continue
        # If the user has fixed the code after a failure, its launches measured other code.
        has_failed = result is not None and result.status in ("failed", "oom")
        is_edited = result is not None and edited_files(result.source_hashes)
        is_obsolete = has_failed and is_edited and not planned.is_extended
        done = 0
        if result and not is_obsolete:
            saved = planned.directory.launches_saved(planned.job.processes)
            done = max(result.launches_done, saved)
        resumed.append(_changed(planned, changes, done).with_secrets())
    if changes and resumed and all(_has_all_launches(planned) for planned in resumed):
        raise ConfigError(
            f"Every job has {changes['repeats']} launches or more already, and resume discards "
            "none: raise repeats, or use repeats=auto."
        )
    return resumed


def _stored(planned: PlannedJob) -> Result | None:
    try:
        return planned.directory.read_result()
    except (ConfigError, FileNotFoundError):  # damaged, or never written
        if planned.is_extended:
            raise  # starting again would delete its launches
        return None


def _changed(planned: PlannedJob, changes: dict[str, Any], kept_launches: int) -> PlannedJob:
    job = updated(planned.job, changes)
    if not job.is_adaptive and (unused := changes.keys() - {"repeats"}):
        raise ConfigError(f"{min(unused)} has no effect without repeats=auto: add that.")
    if isinstance(job.repeats, int):
        job = updated(job, {"repeats": max(job.repeats, kept_launches)})
    blank = planned.blank.with_config({key: getattr(job, key) for key in changes})
    # Once the number of launches has depended on their times, the interval stays sequential.
    blank.sequential |= job.is_adaptive
    return replace(planned, job=job, blank=blank, is_extended=kept_launches > 0)


def _has_all_launches(planned: PlannedJob) -> bool:
    result = planned.result() if planned.is_extended else planned.blank
    return result.status == "ok" and result.launches_done == planned.job.repeats


def record_in_manifest(root: RootDirectory, jobs: Sequence[PlannedJob]) -> None:
    manifest = root.read_manifest()
    changed = {entry.folder: entry for entry in (planned.entry(root) for planned in jobs)}
    entries = [changed.get(entry.folder, entry) for entry in manifest.entries]
    root.write_manifest(replace(manifest, entries=entries))
