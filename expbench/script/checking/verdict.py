"""Deciding, from a job's probes, which of its changes act and whether it still trains the same.

The untouched script runs first, and the first timed launch probes the changed one. More launches
follow only if those two disagree. If only the changed script fits in memory, it goes unchecked.
"""

import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property

from expbench.config.keys import spell
from expbench.config.schema import Job
from expbench.config.script_keys import TUNED_DEFAULTS, asked_value, value_of
from expbench.config.stock import default_job
from expbench.config.warnings import JobWarning
from expbench.results import warnings
from expbench.results.directory import RunDirectory, read_if_present, write_atomically
from expbench.results.facts import ScriptChange, Verification
from expbench.results.schema import OPEN, Error, Result
from expbench.script.checking.agreement import (
    TOLERANCES,
    compare,
    has_moved,
    have_same_batches,
    widened,
)
from expbench.script.checking.records import (
    CHANGED,
    FIXED,
    OF_THE_LAST_RANK,
    PERTURBED,
    UNTOUCHED,
    Probe,
    Trajectory,
)
from expbench.train.summary.job import describe_miss

_MAY_CHANGE_RANDOMNESS = (
    "compiler",
    "data.workers",
    "train.attention",
    "train.channels_last",
    "train.precision",
)
_MAY_SAVE_MEMORY = {
    *("parallelism", "parallelism.checkpointing", "parallelism.bucket_views", "compiler"),
    *("train.attention", "train.fused_optimizer", "train.precision"),
}
_UNTOUCHED_RAN_OUT = "untouched_ran_out"  # an empty file among the probes
_NO_EFFECT = "it was applied, and the script did not change. Its own code may undo it"


@dataclass
class _Comparison:
    needs: str | None = None  # the probe that has to be taken next
    verification: Verification | None = None
    warnings: list[JobWarning] = field(default_factory=list)


class Verdict:
    def __init__(self, job: Job, directory: RunDirectory) -> None:
        self._job, self._directory = job, directory
        self._untouched, self._changed = self._probe(UNTOUCHED), self._probe(CHANGED)
        self._ran_out_file = directory.probes / _UNTOUCHED_RAN_OUT
        self._has_tried_untouched = bool(self._untouched) or self._ran_out_file.exists()

    def go_on_without_untouched(self) -> bool:
        """After a launch ran out of memory: whether it had yet to get changes that may help."""
        if self._has_tried_untouched or _MAY_SAVE_MEMORY.isdisjoint(self._job.script.changes):
            return False
        write_atomically(self._ran_out_file, b"")
        shutil.rmtree(self._directory.snapshot_file(0).parent, ignore_errors=True)
        self._has_tried_untouched = True
        return True

    @cached_property
    def changes(self) -> list[ScriptChange]:
        keys = self._job.script.changes if self._has_tried_untouched else []
        return list(map(self._change, keys))

    @property
    def applied(self) -> tuple[str, ...]:
        return tuple(each.key for each in self.changes if each.state in ("applied", "no_effect"))

    @property
    def probe_of_a_check(self) -> str | None:
        """The probe that an untimed launch has to take before the job goes on."""
        if not self._has_tried_untouched:
            return UNTOUCHED if self._job.script.changes else None
        return None if self._blocking else self._comparison.needs

    @property
    def probe_of_a_timed_launch(self) -> str | None:
        if not self._has_tried_untouched:
            return UNTOUCHED if self._job.verify else None
        return CHANGED if self.applied and not self._changed else None

    def added_to(self, result: Result) -> Result:
        """A job whose change cannot act is skipped, and one that trains differently a mismatch."""
        result = replace(result, changes=self.changes)
        if blocking := self._blocking:
            message = f"{blocking.override} cannot act on this script: {blocking.reason}."
            return replace(result, status="skipped", error=Error(None, message))
        if result.error and result.status == "failed" and self._untouched and self._overrides:
            cause = f"The untouched script ran, so the cause may be {self._overrides}."
            error = replace(result.error, message=f"{result.error.message}\n  {cause}")
            result = replace(result, error=error)
        if self._has_tried_untouched and not self._untouched:
            result = result.with_warnings([warnings.untouched_ran_out()])
        found = self._comparison
        result = replace(result, verification=found.verification)
        result = result.with_warnings([*self._idle_changes(), *found.warnings])
        if found.verification and (miss := found.verification.first_miss):
            message = (
                f"{describe_miss(miss, 'the untouched script')}\n  With {self._overrides}, the "
                "script trains differently."
            )
            return replace(result, status="mismatch", error=Error(miss.rank, message))
        if found.needs and result.status not in OPEN and not result.error:
            message = "It was stopped before its changes had been checked."
            return replace(result, status="cancelled", error=Error(None, message))
        return result

    def _change(self, key: str) -> ScriptChange:
        asked = asked_value(self._job, key)
        change = ScriptChange(key, spell(asked), "applied")
        before = self._untouched.standings[key] if self._untouched else None
        if before and before.current == asked:
            return replace(change, state="already")
        if before and before.obstacle:
            return replace(change, state="cannot_act", reason=before.obstacle)
        if not self._changed:
            return change
        if (after := self._changed.standings[key]).current != asked:
            return replace(change, state="no_effect", reason=_NO_EFFECT)
        return replace(change, edit=after.edit, file=after.file, line=after.line, code=after.code)

    @property
    def _blocking(self) -> ScriptChange | None:
        """The defaults that stock=false turns on were not asked for one by one."""
        failed = (x for x in self.changes if x.state in ("cannot_act", "no_effect"))
        return next((x for x in failed if self._job.stock or x.key not in TUNED_DEFAULTS), None)

    @property
    def _overrides(self) -> str:
        return " ".join(each.override for each in self.changes if each.state == "applied")

    def _idle_changes(self) -> list[JobWarning]:
        """One that only restates torch's default, as a sweep's baseline does, needs no warning."""
        plain = default_job(is_stock=True)
        return [
            warnings.change_not_made(each.override, each.reason)
            for each in self.changes
            if each.state != "applied"
            and value_of(self._job, each.key) != value_of(plain, each.key)
        ]

    @cached_property
    def _comparison(self) -> _Comparison:
        untouched, changed = self._untouched, self._changed
        if not (untouched and changed and self._job.verify):
            return _Comparison()
        hook = self._job.parallelism.comm_hook if "parallelism.comm_hook" in self.applied else None
        rounding = [x for x in TOLERANCES if x in (untouched.rounding, changed.rounding, hook)][-1]
        limits = TOLERANCES[rounding]
        found = compare(untouched, changed, rounding, limits)
        if hook == "powersgd":
            lossy = warnings.lossy_updates(found.max_parameter_error or 0)
            return _Comparison(None, replace(found, passed=None, first_miss=None), [lossy])
        if found.passed and not has_moved(untouched):
            return _Comparison(warnings=[warnings.no_update_compared(self._overrides)])
        if found.passed:
            return _Comparison(None, found)

        if not (perturbed := self._probe(PERTURBED + rounding)):
            return _Comparison(PERTURBED + rounding)
        wider = widened(limits, compare(untouched, perturbed, rounding, limits))
        if not (wider and have_same_batches(untouched, perturbed)):
            return _Comparison(warnings=[warnings.does_not_repeat(self._overrides)])
        if (found := compare(untouched, changed, rounding, wider)).passed:
            return _Comparison(None, found)

        if not (untouched_fixed := self._probe(UNTOUCHED + FIXED)):
            return _Comparison(UNTOUCHED + FIXED)
        if not (changed_fixed := self._probe(CHANGED + FIXED)):
            return _Comparison(CHANGED + FIXED)
        if not (fixed := compare(untouched_fixed, changed_fixed, rounding, wider)).passed:
            return _Comparison(None, fixed)
        suspects = [
            x.override
            for x in self.changes
            if x.key in _MAY_CHANGE_RANDOMNESS and x.state == "applied"
        ]
        has_other_batches = not have_same_batches(untouched, changed)
        said = warnings.other_randomness(" ".join(suspects) or self._overrides, has_other_batches)
        return _Comparison(None, fixed, [said])

    def _probe(self, name: str) -> Probe | None:
        file_of = self._directory.probe_file
        probe = read_if_present(file_of(name), Probe)
        if probe and (last := read_if_present(file_of(name + OF_THE_LAST_RANK), Trajectory)):
            probe.trajectories.append(last)
        return probe
