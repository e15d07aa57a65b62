"""A watched job that the kernel kills for lack of memory."""

import pytest

from expbench.watch.analysis import analyze_run
from expbench.watch.reading.run import read_run
from support.planted_watch import MIB, Job, write_launch, write_manifest


@pytest.mark.parametrize(
    ("oom_kills", "exit_status", "is_found"),
    [(1, -9, True), (1, 1, True), (0, -9, False), (1, -15, False)],
)
def test_a_kill_needs_the_kernels_count_and_an_end_that_agrees(
    tmp_path, oom_kills, exit_status, is_found
):
    job = Job(steps=40, device_name="NVIDIA H100 80GB HBM3")
    job["host_memory_bytes"][2] = 9216 * MIB
    ended_at = job.write(tmp_path, exits=False)
    write_launch(tmp_path, ended_at=ended_at, exit_status=exit_status, oom_kills=oom_kills)
    analysis, _ = analyze_run(read_run(tmp_path))
    found = [each for each in analysis.findings if each.kind == "out_of_memory"]
    assert [(each.rank, each.step) for each in found] == [(2, 40)] * is_found
    if is_found:
        assert "9.00 GiB" in found[0].message and "16.0 GiB" in found[0].message
        assert analysis.predict_command == "expbench predict hardware=h100 -- torchrun train.py"


@pytest.mark.parametrize(
    ("kind", "message", "is_found"),
    [("KeyError", "'labels'", False), ("RuntimeError", "Connection closed by peer", True)],
)
def test_a_ranks_own_error_is_not_taken_for_another_jobs_kill(tmp_path, kind, message, is_found):
    job = Job(steps=40)
    error = {"type": kind, "message": message, "traceback": "", "is_out_of_memory": False}
    job.events[0].append(("error", 40, 0.05, error))
    write_manifest(tmp_path, command=("srun", "-n", "4", "python", "train.py"))
    write_launch(tmp_path, ended_at=job.write(tmp_path, exits=False), exit_status=1, oom_kills=1)
    analysis, _ = analyze_run(read_run(tmp_path))
    assert any(each.kind == "out_of_memory" for each in analysis.findings) == is_found
    if is_found:
        assert analysis.predict_command.endswith(f" world_size={job.ranks} -- python train.py")
