"""Kernels to operators, operators to modules, and matmuls to the roofline."""

import copy
import json
import pickle
import re

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from expbench.diagnose.report import finding_lines
from expbench.diagnose.trace import operators
from expbench.diagnose.trace.diagnose import diagnose
from expbench.diagnose.trace.evidence import Context
from expbench.measure.meters.ranges import added_ranges
from support.marks import needs_browser
from support.pages import HOSTILE, texts
from support.simulated_gpu import GEMM, Gpu


def transformer(mlp_us=2000, name="MLP"):
    """As with_stack=True records it: three blocks, whose backward takes twice their forward."""
    shapes = {"Input Dims": [[8192, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
    layers = [
        (kind, us, block) for block in range(3) for kind, us in (("Norm", 100), (name, mlp_us))
    ]

    def step(gpu):
        first = len(gpu.events)
        with gpu.range("nn.Module: Net_0", "python_function"):
            for block in range(3):
                with gpu.range(f"nn.Module: Block_{block}", "python_function"):
                    for number, (kind, us, _) in list(enumerate(layers))[2 * block :][:2]:
                        link = {"Sequence number": first + number}
                        gpu.op("aten::view", "view", 0, **link)  # it only peeks at the number
                        with gpu.range(f"nn.Module: {kind}_{block}", "python_function"):
                            op = ("aten::mm", GEMM) if kind == name else ("aten::rms_norm", "norm")
                            gpu.op(*op, us, **link, **shapes)
        for number, (_, us, _) in reversed(list(enumerate(layers))):
            with gpu.node("Backward0", first + number):
                gpu.op("aten::backward_op", "grad", 2 * us)

    return Gpu().run(step, steps=2)


def modules_of(diagnosis):
    return {module.name: module for module in diagnosis.ranks[0].top_modules}


def test_kernels_are_charged_to_their_operator_and_module(tmp_path):
    diagnosis = diagnose(transformer().save(tmp_path / "a.json"))
    (rank,), modules = diagnosis.ranks, modules_of(diagnosis)
    assert {x.name: x.operator for x in rank.top_operators}[GEMM] == "aten::mm"
    mlp = rank.top_modules[0]
    assert (mlp.name, mlp.parent, mlp.instances, mlp.count) == ("Net/Block/MLP", "Net/Block", 3, 6)
    assert (mlp.forward_us, mlp.backward_us) == (6 * 2000, 6 * 4000)
    assert modules["Net"].time_us == rank.compute_us and modules["Net/Block"].self_us == 0


def test_a_matmul_is_placed_on_its_devices_roofline(tmp_path):
    (point,) = diagnose(transformer().save(tmp_path / "a.json")).ranks[0].roofline
    assert (point.count, point.dtype, point.bound) == (6, "bf16", "compute")
    assert (point.tflops, point.gb_s) == pytest.approx((137.44, 83.89), abs=0.01)
    assert point.roofline_pct == pytest.approx(13.9, abs=0.01)

    shapes = {"Input Dims": [[1, 8192], [8192, 8192]], "Input type": ["c10::BFloat16"] * 2}
    gpu = Gpu().run(lambda gpu: gpu.op(us=50, **shapes))
    (point,) = diagnose(gpu.save(tmp_path / "a.json")).ranks[0].roofline
    assert (point.bound, round(point.roofline_pct)) == ("memory", 80)


def test_flops_agree_with_torchs_counter(tmp_path):
    def work(device):
        a, b = torch.ones(3, 5, 7, device=device), torch.ones(3, 7, 11, device=device)
        return a @ b, torch.baddbmm(a @ b, a, b), a[0] @ b[0], torch.addmm(b[0, 0], a[0], b[0])

    q = torch.ones(2, 4, 32, 16, requires_grad=True)
    with profile(record_shapes=True) as profiler:
        work("cpu")
        for is_causal in (False, True):
            nn.functional.scaled_dot_product_attention(
                q, q, q, is_causal=is_causal
            ).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "a.json"))
    points = diagnose(tmp_path).ranks[0].roofline
    with FlopCounterMode(display=False) as matmuls:
        work("meta")
    assert sum(x.flops * x.count for x in points if "mm" in x.operator) == matmuls.get_total_flops()
    with FlopCounterMode(display=False) as attention:
        meta = q.to("meta")
        torch.ops.aten._scaled_dot_product_flash_attention(meta, meta, meta)[0].sum().backward(
            inputs=[meta]
        )
    full = attention.get_total_flops()
    assert sum(x.flops for x in points if "attention" in x.operator) == full + full / 2
    assert all(point.bound is None and point.tflops > 0 for point in points)


def test_is_causal_is_where_torch_has_it():
    for name, position in operators._IS_CAUSAL.items():
        schema = getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default._schema
        assert schema.arguments[position].name == "is_causal"


def test_a_model_that_is_copied_or_saved_does_not_take_the_ranges_with_it():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    with added_ranges([model]):
        copied, saved = copy.deepcopy(model), pickle.dumps(model)
    assert b"expbench" not in saved and not model._forward_hooks
    assert torch.equal(copied(x), model(x)) and torch.equal(pickle.loads(saved)(x), model(x))


def test_ranges_are_not_compiled_when_a_compiled_function_calls_the_model():
    class Breaking(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model, frames = nn.Sequential(Breaking(2, 2), nn.ReLU()), torch._dynamo.utils.counters["frames"]
    step = torch.compile(lambda x: model(x).sum(), backend="eager")
    step(torch.ones(2))
    before = frames["total"]
    with added_ranges([model]), profile() as profiler:
        step(torch.ones(2))
    assert frames["total"] == before > 0
    assert "nn.Module: 0 (Breaking)" in [event.name for event in profiler.events()]


def test_wrappers_do_not_change_a_modules_name_or_hide_its_backward(tmp_path):
    gpu = transformer()
    for event in list(gpu.events):
        if event["name"] == "nn.Module: Net_0":
            wrapper = {"name": "nn.Module: DistributedDataParallel_0", "ts": event["ts"] - 0.1}
            gpu.events.append(event | wrapper)
        event["name"] = event["name"].replace(": Block", ": FSDPBlock")
        if "evaluate_function" in event["name"]:  # with a hook, only its operator has the number
            gpu.events.append(event | {"name": "MmBackward0", "ts": event["ts"] + 0.1})
            event["args"] = {}
    plain, wrapped = (diagnose(x.save(tmp_path / "a.json")) for x in (transformer(), gpu))
    assert modules_of(wrapped) == modules_of(plain)


def test_two_traces_are_compared_by_module_and_operator(tmp_path, cli, command, without_torch):
    a, b = (transformer(us).save(tmp_path / f"{us}/trace.json") for us in (2000, 3000))
    found = json.loads(cli("compare", a, b.parent, "--json", env=without_torch).stdout)
    assert found["step"]["moved_ms"] == pytest.approx(9)
    assert [(x["name"], x["moved_ms"]) for x in found["modules"]] == [
        ("Net/Block/MLP", 9),
        ("Net/Block/Norm", 0),
    ]
    assert [(x["name"], x["moved_ms"]) for x in found["operators"][:2]] == [
        ("aten::backward_op", 6),
        ("aten::mm", 3),
    ]
    assert "| aten::mm |" in command("compare", a, b, "--markdown")[1]
    status, _, errors = command("compare", a, b, "--fail-slower", "5")
    assert status == 2 and "one launch" in errors


def test_without_a_finding_the_largest_part_and_module_are_named(tmp_path, command):
    trace = transformer().save(tmp_path / "a.json")
    verdict = command("analyze", trace)[1].split("\n\n")[1]
    assert "largest part is other kernels" in verdict and "Net/Block/MLP" in verdict
    assert command("analyze", trace, "--html", trace)[0] == 2 and json.loads(trace.read_text())


@needs_browser
def test_the_page_of_a_trace_draws_its_diagnosis(tmp_path, cli, browser, without_torch):
    name = HOSTILE[0].replace("/", "")
    for rank in (0, 1):
        gpu = transformer(name=name)
        gpu.header["distributedInfo"]["rank"] = rank
        gpu.save(tmp_path / f"in/{rank}.json")
    assert cli("analyze", "in", "--html", "page.html", env=without_torch).returncode == 0
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.get_log("browser") == [] and "pwned" not in browser.title
    titles = [title.split()[0] for title in texts(browser, "figure:has(.point) figcaption")]
    assert titles == ["Where", "Timeline", "Roofline"]
    assert sorted(texts(browser, "figure:nth-of-type(2) .ytick")) == ["rank 0 ", "rank 1 "]
    assert texts(browser, ".top_modules td:first-child") == [
        "Net",
        "  Block",
        f"    {name}",
        "    Norm",
    ]
    assert "14% of compute" in texts(browser, ".roofline td")
    assert (
        texts(browser, ".textpoint") == ["1"]
        and "A traced step takes 18.9 ms" in texts(browser, ".answer")[0]
    )


@needs_browser
def test_the_page_of_two_traces_draws_what_moved(tmp_path, command, browser):
    a, b = (transformer(us).save(tmp_path / f"{us}.json") for us in (2000, 3000))
    assert command("compare", a, b, "--html", "page.html")[0] == 0
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.get_log("browser") == [] and len(texts(browser, "figure:has(.point)")) == 3
    assert texts(browser, ".modules td") == ["Net/Block/MLP", "18.0", "27.0", "+9.00"]


@pytest.mark.parametrize("profiler_us", [0, 4000, 12_000])
def test_a_findings_saving_agrees_with_its_share_of_the_timed_step(tmp_path, profiler_us):
    """The profiler lengthens Python's time, but not that of kernels."""

    def step(gpu):
        gpu.op("aten::mul", "vectorized_elementwise_kernel", 14_000)
        gpu.wait("cudaDeviceSynchronize")
        for _ in range(100):
            gpu.python(profiler_us / 100)
            gpu.op(us=1)

    gpu = Gpu().run(step)
    timed_us = gpu.step_us - profiler_us
    diagnosis = diagnose(gpu.save(tmp_path / "a.json"), Context(timed_step_us=timed_us))
    (line,) = (each for each in finding_lines(diagnosis) if "elementwise" in each)
    ms, saving, cost, part = map(float, re.findall(r"([\d.]+)(?: ms|%)", line))
    assert ms == 7 and saving == pytest.approx(100 * 7000 / timed_us, abs=1)
    assert saving == pytest.approx(cost * part / 100, abs=1)


def test_slow_traced_steps_are_flagged_without_a_finding(tmp_path):
    file = Gpu().run(lambda gpu: (gpu.op(us=10_000), gpu.wait())).save(tmp_path / "a.json")
    slow, alike = (diagnose(file, Context(timed_step_us=us)) for us in (5000, 9000))
    assert not slow.findings and "much slower" in slow.warnings[0] and not alike.warnings
