import shutil

import pytest

import expbench
from support.jobs import custom, events_of


def test_chosen_ranks_are_traced_on_the_users_schedule(bench, job_of):
    schedule = ["profiler.wait=2", "profiler.warmup=0", "profiler.steps=2"]
    result = job_of(*custom("mlp"), "profiler=trace", "profiler.ranks=1", *schedule)
    assert [file.name for file in bench.directory.glob("traces/*")] == ["rank1.pt.trace.json.gz"]
    (rank,) = result.diagnosis.ranks
    assert [step.step for step in rank.steps] == ["ProfilerStep#2", "ProfilerStep#3"]


@pytest.mark.needs("graphviz", lambda: shutil.which("dot"))
def test_full_adds_shapes_stacks_and_memory_and_the_graph_is_drawn(bench, job_of):
    job_of(*custom("mlp"), "profiler=full", "profiler.graph=true", "parallelism=fsdp")
    events = events_of(bench.directory / "traces/rank0.pt.trace.json.gz")
    assert any(event.get("cat") == "python_function" for event in events)
    assert any(event["name"] == "[memory]" for event in events)
    assert any("Input Dims" in event.get("args", ()) for event in events)
    assert "AddmmBackward" in (bench.directory / "graph.dot").read_text()
    assert "weight" in (bench.directory / "graph.svg").read_text()


@pytest.mark.parametrize("parallelism", ["single", "ddp"])
def test_memory_is_told_by_category(job_of, parallelism):
    settings = ["profiler=memory", f"parallelism={parallelism}", "train.batch_size=4"]
    memory = job_of(*custom("healthy", file="slow"), *settings).memory
    weights, layer_output = 4 * (256 * 256 + 256) * 4, 4 * 512 * 256 * 4
    most = {name: max(series) for name, series in memory.timeline.bytes.items()}
    assert most["parameters"] == weights and most["gradients"] == pytest.approx(weights, rel=0.01)
    assert most["optimizer_state"] == pytest.approx(2 * weights, rel=0.001)
    assert most["activations"] == pytest.approx(4 * layer_output, rel=0.01)
    assert sum(memory.peak_by_category.values()) == memory.peak_bytes


def test_fsdp1_holds_its_gradients_through_the_second_microbatch(job_of):
    settings = "profiler=memory", "parallelism=fsdp1", "world_size=2", "train.batch_size=4"
    memory = job_of(*custom("healthy", file="slow"), *settings, "train.microbatches=2").memory
    assert memory.peak_by_category["gradients"] == 4 * (256 * 256 + 256) * 4 // 2


@pytest.mark.parametrize("setting", ["profiler=nsys", "profiler.ranks=[2]"])
def test_a_profiler_that_cannot_record_is_refused(bench, setting):
    with pytest.raises(expbench.ConfigError, match=r"CUDA|world_size=2"):
        bench("profiler=trace", setting)
