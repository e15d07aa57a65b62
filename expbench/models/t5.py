"""transformers' T5."""

from transformers import T5Config, T5ForConditionalGeneration

from expbench.config.schema import Job
from expbench.models.hf_tasks import seq2seq_lm
from expbench.models.huggingface import parameters_on_meta
from expbench.models.workload import Workload


def build(job: Job) -> Workload:
    with parameters_on_meta():
        return seq2seq_lm(T5ForConditionalGeneration(T5Config(**job.model.args)), job)
