"""model.lora, against a plain peft script."""

import sys

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from expbench.compare.work import workload_of
from expbench.config.errors import ConfigError
from expbench.models.workload import call
from expbench.sweep.plan import blank_result
from expbench.train.engine.build import build_workload
from expbench.train.meters.flops import count_flops
from expbench.train.parallel.materialize import materialize
from support.factories.fine_tuned import SHAPE
from support.jobs import custom, hf
from support.planning import job_and_warnings, resolved_job

peft = pytest.importorskip("peft")

RANK = "model.lora.rank=4"


def built(*overrides):
    workload = build_workload(resolved_job("parallelism=single", "train.seq_len=8", *overrides))
    materialize(workload, torch.device("cpu"), seed=0)
    return workload


def losses_of_steps(model, loss):
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


@pytest.mark.parametrize(
    ("keys", "options", "dtype"),
    [
        ("", {}, torch.float32),
        (
            "model.lora.targets=all-linear model.lora.alpha=32 train.precision=pure_bf16",
            {"target_modules": "all-linear", "lora_alpha": 32},
            torch.bfloat16,
        ),
    ],
)
def test_it_trains_as_a_plain_peft_script_does(tmp_path, keys, options, dtype):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(tmp_path)
    ours = built(
        "model=hf", f"model.name='{tmp_path}'", "model.pretrained=true", RANK, *keys.split()
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, **options)).train()

    def described(model):
        return {name: (x.shape, x.dtype, x.requires_grad) for name, x in model.named_parameters()}

    assert described(ours.module) == described(theirs.get_base_model())
    theirs.get_base_model().load_state_dict(ours.module.state_dict())
    inputs, labels = ours.batch(2, torch.Generator().manual_seed(0))

    def our_loss():
        return ours.loss_of(call(ours.module, inputs), labels)

    def their_loss():
        return theirs(**inputs, labels=labels, shift_labels=labels.contiguous()).loss

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        their_loss().backward()
    count = count_flops([], True, ours.module, our_loss)
    assert count.flops + count.discarded == counter.get_total_flops()
    expected = losses_of_steps(theirs, their_loss)
    assert losses_of_steps(ours.module, our_loss) == pytest.approx(expected, rel=2e-3)
    assert expected[-1] < 0.995 * expected[0]


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_adapters_of_a_model_without_weights_start_as_pefts_do(tmp_path, model_type):
    model = built(*hf(tmp_path, model_type=model_type, **SHAPE), RANK).module
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert {name.split(".")[4] for name in trained} == {"q_proj", "v_proj"}
    for name, weight in trained.items():
        bound = 32**-0.5 if "lora_A" in name else 0  # nn.Linear's uniform, or zeros
        assert 0.9 * bound <= weight.abs().max() <= bound, name


def test_a_frozen_vision_tower_gets_no_adapters(tmp_path):
    workload = built(*hf(tmp_path, model_type="llava"), "model.size=tiny", RANK)
    inputs, labels = workload.batch(1, torch.Generator())
    workload.loss_of(call(workload.module, inputs), labels).backward()
    assert all(x.grad is not None for x in workload.module.parameters() if x.requires_grad)


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("llama", "model.lora.targets=qproj", "holds qproj, which is no layer .* mean q_proj"),
        ("llama", "model.lora.targets=[q_proj,value]", "holds value, which is no layer"),
        ("llama", "model.lora.targets=self_attn", "holds self_attn, which is no layer"),
        ("llama", "model.lora.targets=[all-linear,lm_head]", "and not both"),
        ("llama", "parallelism=tp", "cannot split model.lora's adapters"),
        ("llama", "train.precision=float8", "does not combine with model.lora"),
        ("mixtral", "model.lora.targets=all-linear parallelism=ep", "Adapters on experts"),
        ("helium", "", "no default targets .* or to some of down_proj, embed_tokens"),
    ],
)
def test_what_cannot_be_adapted_is_refused(tmp_path, model_type, keys, message):
    with pytest.raises(ConfigError, match=message):
        model = hf(tmp_path, model_type=model_type, **SHAPE)
        build_workload(resolved_job(*model, RANK, *keys.split()))


@pytest.mark.parametrize(
    ("model", "message"),
    [(["model=llama"], "use model=hf"), (custom("mlp"), "call get_peft_model in its factory")],
)
def test_it_is_only_for_transformers_models(model, message):
    with pytest.raises(ConfigError, match=message):
        resolved_job(*model, RANK)


def test_without_peft_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft.utils", None)
    with pytest.raises(ConfigError, match="pip install peft"):
        built("model=hf_gpt2", "model.size=tiny", RANK)


def test_targets_without_a_rank_get_a_warning():
    _, warnings = job_and_warnings("model=hf_gpt2", "model.lora.targets=c_fc")
    assert warnings == ["model.lora.targets has no effect without model.lora.rank."]


def test_training_adapters_is_other_work_than_training_the_model():
    jobs = [resolved_job("model=hf_gpt2", f"model.lora.rank={x}") for x in ("null", 4, 8)]
    assert len({workload_of(blank_result(job, "", {}, "")) for job in jobs}) == 3
