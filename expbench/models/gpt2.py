"""transformers' GPT-2."""

from transformers import GPT2Config, GPT2LMHeadModel

from expbench.config.schema import Job
from expbench.models.hf_tasks import causal_lm
from expbench.models.huggingface import parameters_on_meta
from expbench.models.workload import Workload


def build(job: Job) -> Workload:
    config = GPT2Config(bos_token_id=None, eos_token_id=None, **job.model.args)
    with parameters_on_meta():
        return causal_lm(GPT2LMHeadModel(config), job)
