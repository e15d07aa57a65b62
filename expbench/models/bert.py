"""transformers' BERT."""

from transformers import BertConfig, BertForMaskedLM, BertForQuestionAnswering

from expbench.config.schema import Job
from expbench.models.hf_tasks import masked_lm, question_answering
from expbench.models.huggingface import parameters_on_meta
from expbench.models.workload import Workload


def build(job: Job) -> Workload:
    with parameters_on_meta():
        return masked_lm(BertForMaskedLM(BertConfig(**job.model.args)), job)


def build_qa(job: Job) -> Workload:
    with parameters_on_meta():
        return question_answering(BertForQuestionAnswering(BertConfig(**job.model.args)), job)
