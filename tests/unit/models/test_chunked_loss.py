"""train.loss_chunks, against the loss of whole logits."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from expbench.compat.dispatch import OperatorObserver
from expbench.config.errors import ConfigError
from expbench.models.batches import split_batch
from expbench.models.chunked_loss import chunked_loss
from expbench.models.workload import WorkloadError, call
from expbench.train.engine.build import build_workload
from expbench.train.meters.flops import count_flops
from expbench.train.parallel.materialize import materialize
from support.jobs import custom, hf
from support.planning import resolved_job

LLAMA = "model.args.layers=1", "model.args.vocab_size=1000", "train.seq_len=12"
YOURS = custom("with_labels", file="fine_tuned")


def built(*overrides):
    """The model, and a function that gives the loss of one batch."""
    job = resolved_job("parallelism=single", "train.batch_size=3", *overrides)
    workload = build_workload(job)
    materialize(workload, torch.device("cpu"), seed=0)
    ((inputs, targets),) = split_batch(workload, job, 0).microbatches
    return workload.module, lambda: workload.loss_of(call(workload.module, inputs), targets)


def assert_same_loss_and_gradients(*overrides):
    found = []
    for chunks in (1, 4):
        model, forward = built(*overrides, f"train.loss_chunks={chunks}")
        (loss := forward()).backward()
        found.append({"loss": loss} | {name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@settings(max_examples=25)
@given(length=st.integers(1, 9), chunks=st.integers(1, 12))
def test_any_number_of_slices_covers_every_position_once(length, chunks):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(4, 7), torch.randn(2, length, 4)
    labels = torch.randint(7, (2, length)).masked_fill(torch.rand(2, length) < 0.3, -100)
    expected = F.cross_entropy(head(hidden).transpose(1, 2), labels, reduction="sum")
    torch.testing.assert_close(chunked_loss(head, hidden, labels, chunks), expected)


@pytest.mark.parametrize("model", ["model.args.tied_head=true", "model=moe"])
def test_our_models(model):
    assert_same_loss_and_gradients(model, *LLAMA)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma2", "final_logit_softcapping": 0.2},
        {"model_type": "granite", "logits_scaling": 0.1},
        {"model_type": "opt", "dropout": 0.0},
    ],
)
def test_whatever_follows_the_decoder_is_kept(tmp_path, config):
    assert_same_loss_and_gradients(*hf(tmp_path, **config), "model.size=tiny", "train.seq_len=10")


@pytest.mark.parametrize("wrapping", ["+model.args.peft=false", "+model.args.peft=true"])
def test_your_own_labels_are_shifted_and_ignored_as_transformers_does(wrapping):
    assert_same_loss_and_gradients(*YOURS, wrapping)


def test_no_tensor_holds_all_logits_and_their_recomputation_is_not_counted():
    largest, counts = {}, {}
    for chunks in (1, 4):
        model, forward = built(*LLAMA, f"train.loss_chunks={chunks}")
        rows = []

        def note(operator, args, kwargs, output, rows=rows):
            if isinstance(output, torch.Tensor) and output.shape[-1:] == (1000,):
                rows.append(output.numel() // 1000)

        with OperatorObserver(note):
            forward().backward()
        largest[chunks] = max(each for each in rows if each != 128)  # that is the head's weight
        counts[chunks] = count_flops([], True, model, forward)
    assert largest == {1: 3 * 12, 4: 3 * 3}
    assert counts[4].flops == counts[1].flops
    assert counts[4].recomputed == 2 * (3 * 12) * 128 * 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model=resnet50"], "model=resnet50 is none of them"),
        (["model=hf_bert"], "model=hf_bert is none of them"),
        (["train.seq_len=3"], "use 3 at most"),
        (["parallelism=pp"], "a pipeline gives them only to its loss"),
        (["parallelism=simple_fsdp"], "gather the head for each slice"),
        (custom("mlp"), "mlp is none of them"),
        (
            [*YOURS, "+model.args.model_type=mixtral", "+model.args.output_router_logits=true"],
            "MixtralForCausalLM has another loss",
        ),
    ],
)
def test_it_is_refused_where_it_cannot_apply(keys, message):
    with pytest.raises(ConfigError, match=message):
        build_workload(resolved_job(*keys, "train.loss_chunks=4"))


def test_a_masked_language_model_by_name_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="BertForMaskedLM is not trained as one"):
        built(*hf(tmp_path, model_type="bert"), "model.size=tiny", "train.loss_chunks=4")


def test_your_own_model_needs_labels():
    _, forward = built(*custom("without_labels", file="fine_tuned"), "train.loss_chunks=4")
    with pytest.raises(WorkloadError, match="needs `labels`"):
        forward()
