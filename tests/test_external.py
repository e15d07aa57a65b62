"""expbench as a rank of someone else's launch."""

import sys

import pytest
from conftest import from_file, in_out, needs_hosts, needs_mpi, quick
from sandbox import NODES

import expbench

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


@needs_hosts
def test_torchrun_on_two_hosts_gives_one_directory_and_one_result(login):
    model = quick(*from_file("healthy"), "profiler=trace")
    launchers = [
        login.start(
            *model,
            through=[*TORCHRUN, "--nnodes=2", f"--node-rank={number}", "--master-addr=node1"],
            host=node,
        )
        for number, node in enumerate(NODES)
    ]
    outputs = [login.finish(launcher, expecting=0) for launcher in launchers]
    assert ["Results are in" in output for output in outputs] == [True, False]
    (directory,) = (login.folder / "outputs").iterdir()
    (result,) = expbench.load(directory)
    assert (result.status, result.config["cluster"]["name"]) == ("ok", "external")
    assert [node.hostname for node in result.environment.nodes] == NODES
    assert len(list(directory.glob("traces/*"))) == 2


@needs_mpi
def test_a_failure_under_mpirun_names_its_rank(login):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    login.run(*in_out(*from_file("raises"), "cluster=external"), through=mpirun, expecting=1)
    (result,) = login.results()
    assert (result.status, result.error.rank) == ("failed", 1)
    assert [node.ranks for node in result.environment.nodes] == [[0, 1]]


@pytest.mark.parametrize(
    ("arguments", "is_rank", "words"),
    [
        (["cluster=external"], False, "no rank"),
        (["world_size=3"], True, "2 ranks were started"),
        (["-m", "train.seed=0,1"], True, "one launch"),
    ],
)
def test_what_cannot_be_joined_is_refused(cli, arguments, is_rank, words):
    rank = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    done = cli(*arguments, "device=cpu", env=rank | {"TORCHELASTIC_RUN_ID": "x"} if is_rank else {})
    assert done.returncode == 2 and words in done.stderr
