"""From a resolved job to its prediction."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from expbench.config.errors import Conflict
from expbench.config.hardware import Profile
from expbench.config.schema import Job
from expbench.measure.meters.timeline import CATEGORIES
from expbench.prediction import caveats
from expbench.prediction.commands.jobs import Scripts
from expbench.prediction.commands.records import ScriptSetup
from expbench.prediction.commands.wording import describe
from expbench.prediction.events import Recording, Unmodelled
from expbench.prediction.fit import add_fit
from expbench.prediction.kernels import Kernels
from expbench.prediction.ranges import RANGE, RANGE_IF_MEASURED
from expbench.prediction.recording.microbatch import one_microbatch, with_stages_of
from expbench.prediction.recording.record import record
from expbench.prediction.simulator import simulate
from expbench.results.prediction import BREAKDOWN, Prediction
from expbench.results.units import size
from expbench.train.engine.support import own_step_conflicts


class Predictor:
    """Keeps its recordings, which the jobs of a sweep mostly share."""

    def __init__(self, scripts: Scripts | None = None) -> None:
        self._recordings: dict[str, Recording | Conflict | Unmodelled] = {}
        self.scripts = scripts or Scripts()

    def recording(self, job: Job) -> Recording:
        recording = self._recorded(small := one_microbatch(job))
        has_enough_segments = len(recording.segments) > job.stages
        return recording if has_enough_segments else self._recorded(with_stages_of(job, small))

    def step_ms(self, job: Job, profile: Profile) -> float:
        if job.has_workload:
            recording = self.recording(job)
        else:
            job, recording, _ = self.scripts.simulated(job, profile)
        return 1000 * simulate(job, profile, recording.typical or recording)[0].device

    def anchor_scale(self, anchors: Sequence[tuple[Job, float]], profile: Profile) -> float:
        """Measured over predicted time, for jobs with their measured times."""
        try:
            return geometric_mean(ms / self.step_ms(job, profile) for job, ms in anchors)
        except (Conflict, Unmodelled) as error:
            raise Conflict(f"predict.anchor's own job cannot be predicted. {error}") from None

    def predict(
        self, job: Job, profile: Profile, blank: Prediction, scale: float | None = None
    ) -> Prediction:
        setup = None
        try:
            if job.has_workload:
                recording = self.recording(job)
            else:
                job, recording, setup = self.scripts.simulated(job, profile)
                blank = replace(blank, world_size=job.processes, description=describe(job, setup))
            if recording.has_own_step:
                for reason in own_step_conflicts(job):
                    raise Conflict(reason)
            timelines = simulate(job, profile, recording)
            typical = simulate(job, profile, recording.typical) if recording.typical else timelines
        except (Conflict, Unmodelled) as error:
            status = "skipped" if isinstance(error, Conflict) else "unmodelled"
            return replace(blank, status=status, error=str(error))  # type: ignore[arg-type]

        busiest = min(typical, key=lambda timeline: timeline.seconds["bubble"])
        fullest = max(timelines, key=lambda timeline: timeline.peak)
        to_ms = 1000 * (scale or 1)
        step_ms = busiest.device * to_ms
        low, high = RANGE_IF_MEASURED if scale or profile.is_calibrated else RANGE
        prediction = replace(
            blank,
            step_ms=step_ms,
            step_ms_range=(step_ms * low, step_ms * high),
            breakdown_ms={name: busiest.seconds[name] * to_ms for name in BREAKDOWN},
            peak_bytes=fullest.peak,
            peak_by_category={name: fullest.held_at_peak.get(name, 0) for name in CATEGORIES},
            anchor_scale=scale,
            warnings=[*blank.warnings, *recording.caveats, *caveats.of_settings(job, profile)],
        )
        add_fit(prediction, timelines, job, profile)
        _add_throughput(prediction, step_ms / 1000, job, profile, recording.typical or recording)
        if setup:
            _correct_for_script(prediction, job, setup)
        return prediction

    def _recorded(self, small: Job) -> Recording:
        if (key := repr(small)) not in self._recordings:
            try:
                self._recordings[key] = record(small)
            except (Conflict, Unmodelled) as error:
                self._recordings[key] = error
        if isinstance(found := self._recordings[key], Exception):
            raise found
        return found


def _correct_for_script(prediction: Prediction, job: Job, setup: ScriptSetup) -> None:
    if not (setup.samples or job.script.samples_per_rank or job.script.samples_per_step):
        prediction.samples_per_s = None
    assert prediction.needed_bytes and prediction.reserved_bytes and prediction.capacity_bytes
    to_load = setup.loaded_bytes + prediction.needed_bytes - prediction.reserved_bytes
    if job.parallelism.shards_parameters and to_load > prediction.capacity_bytes:
        prediction.needed_bytes, prediction.fits = max(to_load, prediction.needed_bytes), False
        prediction.warnings.append(
            f"The script moves {size(setup.loaded_bytes)} of weights to the GPU before they are "
            "sharded: build the model on the meta device, or leave it on the CPU for FSDP to move."
        )


def _add_throughput(
    prediction: Prediction, seconds: float, job: Job, profile: Profile, recording: Recording
) -> None:
    prediction.samples_per_s = job.global_batch_size / seconds
    if job.model.flops_per_sample:
        prediction.flops_per_step = round(job.model.flops_per_sample * job.global_batch_size)
    elif recording.knows_flops:
        ranks = job.processes // job.dims.pp
        own = sum(segment.flops for segment in recording.segments) * job.microbatches
        prediction.flops_per_step = round(own * ranks)
    if prediction.flops_per_step and (job.cluster.peak_tflops or not profile.is_cpu):
        given = job.cluster.peak_tflops
        peak = given * 1e12 if given else Kernels(profile, job).peak_flops(recording.compute_dtype)
        prediction.mfu = prediction.flops_per_step / seconds / job.processes / peak

    tokens, price = job.predict.tokens, job.predict.price_per_gpu_hour
    if recording.tokens_per_sample:
        prediction.tokens_per_s = prediction.samples_per_s * recording.tokens_per_sample
    if tokens and prediction.tokens_per_s:
        hours = tokens / prediction.tokens_per_s / 3600
        prediction.days, prediction.gpu_hours = hours / 24, hours * job.processes
        prediction.cost = price * prediction.gpu_hours if price else None
    elif tokens:
        prediction.warnings.append(caveats.NO_TOKENS)
