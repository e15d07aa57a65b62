"""transformers' mixtures of experts, recorded at their full width."""

import pytest
import torch

from expbench.compat.dispatch import OperatorObserver
from expbench.config.keys import updated
from expbench.prediction.events import AttentionCall
from expbench.prediction.recording.build import build_without_weights
from expbench.prediction.recording.microbatch import one_microbatch
from expbench.prediction.recording.record import record
from support.jobs import hf


def refuse_large_tensors(operator, args, kwargs, output):
    assert not isinstance(output, torch.Tensor) or output.is_meta or output.nbytes < 2**26


@pytest.mark.parametrize(("model_type", "experts"), [("deepseek_v3", 256), ("llama4_text", 16)])
def test_no_weight_is_allocated(resolved, tmp_path, model_type, experts):
    job = resolved(*hf(tmp_path, model_type=model_type, num_hidden_layers=4))
    with OperatorObserver(refuse_large_tensors):
        model = build_without_weights(job).module
    assert (
        len(model.get_parameter(next(n for n, x in model.named_parameters() if x.ndim == 3)))
        == experts
    )


def test_latent_attention_and_split_experts_are_recomputed(resolved, tmp_path):
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    job = resolved(
        *hf(tmp_path, model_type="deepseek_v3", **sizes),
        *("parallelism=ep", "world_size=2", "train.batch_size=1", "train.seq_len=32"),
        "train.precision=bf16",
    )
    job = updated(job, {"device": "cuda"})
    plain = record(one_microbatch(job))
    recomputed = record(one_microbatch(updated(job, {"parallelism.checkpointing": 1})))

    def names(events):
        return [event.name for event in events if getattr(event, "work", None)]

    ((block,), (again,)) = (
        [x for x in each.segments if x.is_block] for each in (plain, recomputed)
    )
    assert block.flops == again.flops
    assert (
        names(block.backward).count("grouped_mm"),
        names(again.backward).count("grouped_mm"),
    ) == (4, 6)
    works = [getattr(event, "work", None) for event in block.forward]
    assert [x.width for x in works if isinstance(x, AttentionCall)] == [(192 + 128) / 2]
