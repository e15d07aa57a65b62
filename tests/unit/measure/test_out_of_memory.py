"""The tensors that are listed after a real allocation has failed, against sizes known by hand."""

import gc
import pickle
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from expbench.compat import autograd
from expbench.diagnose.memory.device import diagnose_device
from expbench.diagnose.memory.history import Census, read_histories
from expbench.measure.out_of_memory import MemoryExplainer
from expbench.measure.out_of_memory.census import Block
from expbench.measure.out_of_memory.snapshot import add_allocator
from expbench.system.errors import requested_bytes
from support.planted_snapshots import MIB, segment

pytestmark = [pytest.mark.floor, pytest.mark.latest]
LINES = Path(__file__).read_text().splitlines()
ROWS, WIDTH, TOO_MUCH = 512, 256, 1 << 58
ACTIVATION, WEIGHT = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH
CUDA_MESSAGE = (
    "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of 79.19 GiB of "
    "which 512.00 MiB is free. Including non-PyTorch memory, this process has 78.68 GiB memory in "
    "use. Of the allocated memory 96.00 MiB is allocated by PyTorch, and 4.00 MiB is reserved"
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False)  # first
        self.second = nn.Linear(WIDTH, WIDTH, bias=False)  # second
        self.calls = 0

    def block(self, x):
        self.calls += 1
        x = self.second(x)  # linear
        return x.sin()  # sin

    def forward(self, x, fails, recomputes, differs):
        x = self.first(x).tanh()  # tanh
        if differs:
            x = x.cos().cos().cos().cos()
        x = checkpoint(self.block, x, use_reentrant=False) if recomputes else self.block(x)
        x = x.repeat(1, 3).exp()  # exp
        if fails:
            torch.empty(TOO_MUCH, dtype=torch.uint8)  # request
        return x


def train(model, explainer, failing_step, recomputes=False, differs=False):
    optimizer = torch.optim.Adam(model.parameters())  # optimizer
    table = torch.zeros(5 * MIB, dtype=torch.uint8)  # table
    outputs = {}
    for step in range(failing_step + 1):
        fails = step == failing_step
        explainer.lines.start()
        output = model(torch.ones(ROWS, WIDTH), fails, recomputes, differs and fails)
        output.mean().backward()
        optimizer.step()
        outputs[step] = output.detach()[:, :WIDTH].clone()  # kept
        del output
    return table


@pytest.fixture
def explained(monkeypatch):
    """Other tests' objects are hidden from the census."""
    earlier = gc.get_objects()
    known, all_objects = set(map(id, earlier)), gc.get_objects
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    monkeypatch.setattr(gc, "get_objects", lambda: [x for x in all_objects() if id(x) not in known])
    if sys.gettrace():
        pytest.skip("a debugger or coverage has the trace function")

    def explain(*arguments, **options):
        model, explainer = Model(), MemoryExplainer()
        with pytest.raises(RuntimeError) as caught:
            train(model, explainer, *arguments, **options)
        calls = model.calls
        memory = diagnosed(pickle.loads(explainer.explain(caught.value)))
        assert model.calls == calls and sys.gettrace() is None
        return memory

    yield explain
    del earlier


def diagnosed(snapshot):
    (history,) = read_histories(snapshot)
    return diagnose_device(history, msgspec.convert(snapshot["expbench"], Census), "", 1)


def by_name(sites):
    return {LINES[site.line - 1].rpartition("# ")[2]: site.bytes for site in sites}


@pytest.mark.parametrize("step", [0, 1, 4])
def test_tensors_get_their_category_and_line_in_any_step(explained, step):
    memory = explained(step)
    assert (memory.oom_request_bytes, memory.oom_phase) == (TOO_MUCH, "forward")
    assert list(by_name([memory.oom_site])) == ["request"]
    state = 2 * (2 * WEIGHT + 4) if step else 0
    assert memory.by_category == {
        "parameters": 2 * WEIGHT,
        "gradients": 2 * WEIGHT if step else 0,
        "optimizer_state": state,
        "activations": 6 * ACTIVATION,  # the input, and those of tanh, linear and exp
        "other": 5 * MIB + step * ACTIVATION,
        "temporary": 0,
        "unknown": 0,
    }
    expected = {"tanh": 2 * ACTIVATION, "linear": ACTIVATION, "exp": 3 * ACTIVATION}
    expected |= {"first": WEIGHT, "second": WEIGHT, "table": 5 * MIB}
    expected |= {"optimizer": state, "kept": step * ACTIVATION} if step else {}
    assert by_name(memory.top_sites) == expected


def test_a_step_that_differs_from_the_first_gets_no_line_of_another_operator(explained):
    memory = explained(2, differs=True)
    assert memory.by_category["activations"] == 10 * ACTIVATION
    assert not {"linear", "sin"} & by_name(memory.top_sites).keys()


@pytest.mark.parametrize("is_old_torch", [False, True])
def test_a_checkpoint_is_not_recomputed(explained, monkeypatch, is_old_torch):
    if is_old_torch:
        monkeypatch.setattr(autograd, "hasattr", lambda *_: False, raising=False)
    assert explained(1, recomputes=True).by_category["activations"] == 5 * ACTIVATION


def test_another_error_is_not_explained_and_a_debugger_keeps_its_trace_function():
    explainer, before = MemoryExplainer(), sys.gettrace()

    def debugger(*_):
        return None

    sys.settrace(debugger)
    try:
        explainer.lines.start()
        assert explainer.explain(ValueError("shape")) is None and sys.gettrace() is debugger
    finally:
        sys.settrace(before)


def test_a_gpus_blocks_are_labelled_and_its_message_gives_the_rest():
    blocks = [(40 * MIB, []), (36 * MIB, None), (24 * MIB, [])]
    allocator = {
        "segments": [segment(0, blocks, device=1), segment(0, blocks, device=0)],
        "device_traces": [[], []],
    }
    failure = {"action": "oom", "size": requested_bytes(CUDA_MESSAGE)}
    snapshot = {"device_traces": [[], [failure]], "expbench": {"device": "cuda"}}
    found = {76 * MIB: Block(24 * MIB, "parameters", (("/job/a.py", 3, "f"),))}
    add_allocator(snapshot, allocator, 1, found, CUDA_MESSAGE)
    memory = diagnosed(snapshot)
    assert (memory.device, memory.oom_request_bytes) == ("cuda:1", 1536 * MIB)
    assert (memory.by_category["parameters"], memory.by_category["unknown"]) == (24 * MIB, 72 * MIB)
    assert (memory.capacity_bytes, memory.fragmentation.free_bytes) == (612 * MIB, 4 * MIB)
    assert [(site.line, site.bytes) for site in memory.top_sites] == [(3, 24 * MIB)]


@pytest.mark.parametrize("history", [[], [{"action": "oom", "size": 1, "device_free": 512 * MIB}]])
@pytest.mark.parametrize(("limit", "capacity"), [("", 612), (" 200.00 MiB allowed;", 200)])
def test_a_gpus_capacity_is_that_of_the_failure_after_a_cleanup(history, limit, capacity):
    allocator = {"segments": [segment(0, [(2 * MIB, [])])], "device_traces": [history]}
    snapshot = {"device_traces": [[{"action": "oom", "size": 1}]], "expbench": {"device": "cuda"}}
    add_allocator(snapshot, allocator, 0, {}, CUDA_MESSAGE + limit)
    assert diagnosed(snapshot).capacity_bytes == capacity * MIB


def test_a_memory_mapped_dataset_is_not_held(tmp_path):
    size = 1 << 34
    with (tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(size)
    tokens = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as failure:
        tokens.new_empty(TOO_MUCH)
    assert diagnosed(pickle.loads(MemoryExplainer().explain(failure.value))).held_bytes < size
