"""Predicts for a driver, which never imports torch: see sweep.fixes and tune.estimates."""

from dataclasses import replace
from typing import Any

import msgspec
import torch

from expbench.config.hardware import Profile
from expbench.config.keys import updated
from expbench.config.profiles import gpu_like
from expbench.config.schema import Job
from expbench.prediction.fixes.finding import add_fixes, find_fixes
from expbench.prediction.predictor import Predictor
from expbench.prediction.traits import couples_samples, traits_of
from expbench.results.prediction import Prediction
from expbench.sweep.fixes import Shortage
from expbench.train.probe import model, serve

_predictor = Predictor()


def predict(question: str) -> Any:
    """The question is a resolved job and a profile."""
    job, profile = msgspec.json.decode(question, type=tuple[Job, Profile])
    return msgspec.to_builtins(_predict(_completed(Shortage(job, profile))))


def memory(*questions: str) -> list[Any]:
    """Each question is a Shortage. A job that does not fit gets its fixes."""
    asked = [_completed(msgspec.json.decode(each, type=Shortage)) for each in questions]
    pairs = [(_predict(each), each) for each in asked]
    add_fixes(_predictor, [pair for pair in pairs if pair[0].fits is False])
    return [msgspec.to_builtins(prediction) for prediction, _ in pairs]


def fixes(question: str, seconds: str) -> Any:
    shortage = _completed(msgspec.json.decode(question, type=Shortage))
    return msgspec.to_builtins(find_fixes(_predictor, shortage, float(seconds)))


def gpu(device: str) -> tuple[str, int]:
    properties = torch.get_device_module(device).get_device_properties(0)
    return properties.name, properties.total_memory


def traits(encoded_job: str) -> Any:
    return msgspec.to_builtins(traits_of(msgspec.json.decode(encoded_job, type=Job)))


def couples(encoded_job: str) -> bool | None:
    return couples_samples(msgspec.json.decode(encoded_job, type=Job))


def _completed(asked: Shortage) -> Shortage:
    """A profile with no memory stands for this machine's GPUs."""
    threads = asked.job.cluster.threads_per_rank or 1
    asked = replace(asked, job=updated(asked.job, {"cluster.threads_per_rank": threads}))
    if asked.is_on_local_gpus:
        asked.available_ranks = torch.get_device_module(asked.job.device).device_count()
    if not asked.profile.memory_gib:
        asked.profile = gpu_like(*gpu(asked.job.device))
    return asked


def _predict(asked: Shortage) -> Prediction:
    blank = Prediction(overrides={}, status="ok", hardware=asked.profile.name)
    return _predictor.predict(asked.job, asked.profile, blank)


if __name__ == "__main__":
    serve({each.__name__: each for each in (predict, memory, fixes, gpu, traits, couples, model)})
