"""Predicts memory for a driver, which never imports torch: see sweep.memory_check."""

from dataclasses import replace
from typing import Any

import msgspec
import torch

from expbench.config.hardware import Profile
from expbench.config.keys import updated
from expbench.config.schema import Job
from expbench.engine.probe import serve
from expbench.prediction.predictor import Predictor
from expbench.results.prediction import Prediction


def memory(*questions: str) -> list[Any]:
    """Each question is a resolved job and a profile. One with no memory stands for GPU 0."""
    predictor, answers = Predictor(), []
    for question in questions:
        job, profile = msgspec.json.decode(question, type=tuple[Job, Profile])
        job = updated(job, {"cluster.threads_per_rank": profile.threads})
        if not profile.memory_gib:
            total = torch.get_device_module(job.device).get_device_properties(0).total_memory
            profile = replace(profile, memory_gib=total / 2**30)
        blank = Prediction(overrides={}, status="ok", hardware=profile.name)
        answers.append(msgspec.to_builtins(predictor.predict(job, profile, blank)))
    return answers


if __name__ == "__main__":
    serve({"memory": memory})
