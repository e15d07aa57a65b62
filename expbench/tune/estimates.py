"""What `expbench tune` learns about a model before any launch, by asking a torch subprocess."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import msgspec
import psutil

from expbench.config.hardware import Profile
from expbench.config.profiles import any_cpu, gpu_like, gpu_named, with_links
from expbench.config.schema import Data, Job
from expbench.config.validate import hardware_profile
from expbench.launch.clusters.probe import OpenProbe
from expbench.results.prediction import Prediction, Traits
from expbench.sweep.capacity import usable_bytes
from expbench.sweep.progress import Progress
from expbench.tune.files import Space
from expbench.tune.prediction_order import PredictionOrder

_NEARLY_FULL = 0.9  # of the memory limit, which allows for the error of a prediction
_LAUNCHES_SAVED, _STEPS_OF_A_LAUNCH, _CPU_START_UP_S, _GPU_START_UP_S = 3, 10, 0.5, 10


class Estimator:
    """Every answer is None for a script, for another revision, or after the `deadline`."""

    def __init__(self, job: Job, deadline: float) -> None:
        self._memory_gib = job.tune.memory_gib  # a set-up's own job does not have it
        self._probe = None
        if job.has_workload and not job.revision:
            self._probe = OpenProbe(job, "expbench.prediction.probe", deadline)

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    def ask_about_model(self, job: Job, *question: str) -> Any:
        """Replaces `ask_torch`, which would start a new process for each question."""
        return self._ask(*question) or {}

    def traits(self, job: Job) -> Traits | None:
        answer = self._ask("traits", _encoded(job))
        return msgspec.convert(answer, Traits) if answer else None

    def loss_couples_samples(self, job: Job) -> bool | None:
        return self._ask("couples", _encoded(job))

    def gpu(self, job: Job) -> tuple[str, int] | None:
        """The name and memory of this machine's first GPU."""
        return self._ask("gpu", job.device)

    def assumed_profile(self, job: Job) -> Profile:
        """The hardware to predict for. It is only a first guess, which the trials correct."""
        if job.hardware:
            return with_links(hardware_profile(job.hardware))
        if job.device == "cpu":
            return any_cpu(psutil.virtual_memory().total / job.processes)
        if job.cluster.name == "local" and (found := self.gpu(job)):
            return gpu_like(found[0], found[1] // (job.processes if job.shares_gpus else 1))
        return gpu_named(job.cluster.gpu_type)

    def memory_binds(self, job: Job) -> bool:
        """Whether the job is predicted to need nearly all of its memory, or more."""
        profile = self.assumed_profile(job)
        capacity = usable_bytes(profile.device, profile.memory_gib * 2**30)
        limit = min(capacity, (self._memory_gib or math.inf) * 2**30)
        found = self.prediction(job, profile)
        return bool(found and found.peak_bytes and found.peak_bytes > _NEARLY_FULL * limit)

    def predict_all(
        self, space: Space, jobs: Sequence[Job], profile: Profile, until: float, progress: Progress
    ) -> None:
        """Predicts the most promising set-ups, and as many others as it can before `until`."""
        candidates = space.candidates
        if profile.device != "cpu" or space.predicted_for or space.base.cluster.name == "local":
            space.capacity_bytes = usable_bytes(profile.device, profile.memory_gib * 2**30)
        limit = min(space.limit_bytes or math.inf, space.capacity_bytes or math.inf)
        if not self._probe:
            return
        order = PredictionOrder(candidates, jobs, limit)

        def chosen() -> Iterator[int]:
            yield from order.first()
            end = min(until, time.monotonic() + _worth_s(space, limit))
            yield from takewhile(lambda _: time.monotonic() < end, order.rest())

        counting = progress.counting("Predicting", candidates, "set-ups")
        for _, index in zip(counting, chosen(), strict=False):
            candidates[index].prediction = self.prediction(jobs[index], profile)

    def prediction(self, job: Job, profile: Profile) -> Prediction | None:
        without_loader = replace(job, data=Data())  # so that more set-ups share an answer
        answer = self._ask("predict", _encoded((without_loader, profile)))
        return answer and msgspec.convert(answer, Prediction)

    def _ask(self, *question: str) -> Any:
        return self._probe and self._probe.ask(*question)


def _worth_s(space: Space, limit_bytes: float) -> float:
    """How long further predictions may take. If memory is ample, they save only a few launches."""
    made = [each.prediction for each in space.candidates if each.prediction]
    peaks, steps_ms = [x.peak_bytes or 0 for x in made], [x.step_ms for x in made if x.step_ms]
    if space.predicted_for or not steps_ms or max(peaks) > limit_bytes / 2:
        return math.inf
    start_up_s = _CPU_START_UP_S if space.base.device == "cpu" else _GPU_START_UP_S
    return _LAUNCHES_SAVED * (start_up_s + _STEPS_OF_A_LAUNCH * min(steps_ms) / 1000)


def _encoded(content: object) -> str:
    return msgspec.json.encode(content).decode()
