"""Models whose blocks only look alike, or whose work is random, against counts by hand."""

import pytest

from expbench.models.hf_named import build as build_hf
from expbench.prediction.events import Allocation
from expbench.prediction.recording import record
from expbench.prediction.recording.repeats import BlocksDiffer, Repeats
from support.jobs import custom, hf

LAYER = 3 * 2 * 8 * 32 * 32  # forward and backward, for 8 rows
ONE_RANK = "parallelism=single", "train.batch_size=8", "device=cpu"
TINY_OPT = {"model_type": "opt", "hidden_size": 8, "ffn_dim": 8, "num_attention_heads": 1}
TINY_OPT |= {"word_embed_proj_dim": 8, "vocab_size": 8, "num_hidden_layers": 4}


@pytest.fixture
def stack(resolved):
    model = custom("stack", file="uneven")
    return lambda kind: record.record(resolved(*model, f"model.args.kind={kind}", *ONE_RANK))


def flops(recording):
    return sum(segment.flops for segment in recording.segments)


def kept_bytes(recording):
    events = [event for segment in recording.segments for event in segment.forward]
    return sum(event.bytes for event in events if isinstance(event, Allocation))


@pytest.mark.parametrize("kind", ["getattr", "buffer", "counter", "table"])
def test_every_way_of_knowing_a_blocks_position_is_followed(stack, kind):
    recording = stack(kind)
    assert flops(recording) == 4 * LAYER and not recording.caveats


@pytest.mark.parametrize("kind", ["torch", "checkpointed", "bernoulli", "randint", "python"])
def test_dropped_layers_give_the_expected_work_and_the_memory_of_all(stack, kind):
    recording = stack(kind)
    assert (flops(recording.typical), flops(recording)) == (4 * LAYER, 16 * LAYER)
    assert kept_bytes(recording) > 2 * kept_bytes(recording.typical)
    assert "Random numbers decide" in recording.caveats[0]


def test_a_random_number_of_passes_is_averaged(resolved):
    recording = record.record(resolved(*custom("recycling", file="uneven"), *ONE_RANK))
    assert (flops(recording.typical), flops(recording)) == (3 * LAYER, 5 * LAYER)


def test_numbers_that_decide_nothing_are_not_warned_of(stack):
    recording = stack("never_drops")
    assert (flops(recording), recording.typical, recording.caveats) == (16 * LAYER, None, [])


@pytest.mark.parametrize("kind", ["numpy", "generator"])
def test_numpys_numbers_are_seeded_and_warned_of(stack, kind):
    first, second = stack(kind), stack(kind)
    assert [x.flops for x in first.segments] == [x.flops for x in second.segments]
    assert "draws random numbers" in first.caveats[0]


def test_the_layerdrop_of_transformers(resolved, tmp_path):
    job = *hf(tmp_path, **TINY_OPT), *ONE_RANK, "train.seq_len=4"
    dropping = record.record(resolved(*job, "+model.args.layerdrop=0.5"))
    half = record.record(resolved(*job, "model.args.num_hidden_layers=2"))
    assert flops(dropping.typical) == flops(half) and not half.caveats
    assert sum(segment.is_block for segment in dropping.segments) == 4


def test_a_block_that_stands_for_others_cannot_read_its_index(resolved, tmp_path):
    model = build_hf(resolved(*hf(tmp_path, **TINY_OPT), *ONE_RANK)).module
    repeats = Repeats(model, [f"model.decoder.layers.{n}" for n in range(4)], ())
    assert set(repeats.templates.values()) == {"model.decoder.layers.1"}
    index = getattr(model.model.decoder.layers[1].self_attn, "layer_idx", 0)
    for use in (bool, str, hash, [0, 1].__getitem__, [0, 1].count, lambda number: number % 2):
        with pytest.raises((BlocksDiffer, TypeError)):
            use(index)


def test_blocks_with_lora_stand_for_each_other(resolved, tmp_path):
    job = resolved(*hf(tmp_path, **TINY_OPT), *ONE_RANK, "model.lora.rank=2")
    blocks = [each for each in record.record(job).segments if each.is_block]
    assert len(blocks) == 4 and blocks[1].forward is blocks[2].forward
