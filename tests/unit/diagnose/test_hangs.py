"""Which rank a hang is blamed on."""

import pickle
import random
import socket

import pytest

from expbench.diagnose.hangs.rule import diagnose_hang, diagnose_mismatch
from expbench.launch.flight_recorder import trimmed
from support.planted_dumps import dump, entry, hung_mesh, issued

IN_TORCH = "/env/torch/distributed/distributed_c10d.py"


def stack(file, line=1):
    other_thread = (
        'Thread 0x1 (most recent call first):\n  File "/env/threading.py", line 9 in wait'
    )
    return (
        f'{other_thread}\n\nThread 0x2 (most recent call first):\n  File "{file}", line {line} in f'
    )


@pytest.mark.parametrize(
    ("stacks", "waiting", "blamed", "words"),
    [
        ([stack(IN_TORCH), stack("/my/model.py", 7)], [], 1, "/my/model.py:7, in f"),
        ([stack("/any/file.py"), stack("/my/model.py")], [0], 1, "model.py"),
        ([stack("/any/file.py"), stack("/my/model.py")], [1], 0, "file.py"),
        ([stack("/a/expbench/train/engine/loop.py"), stack(IN_TORCH)], [], 0, "loop.py"),
        ([stack("/my/model.py")] * 2, [], None, "No rank is waiting"),
        ([stack(IN_TORCH)] * 2, [], None, "Every rank is waiting"),
        ([stack(IN_TORCH), stack(IN_TORCH), stack(IN_TORCH, 2)], [], 2, "Rank 2 is at"),
        ([stack(IN_TORCH), ""], [1], 1, "does not answer"),
    ],
)
def test_the_rank_that_is_not_waiting_is_blamed(stacks, waiting, blamed, words):
    hang = diagnose_hang({}, dict(enumerate(stacks)), waiting=waiting)
    assert hang.rank == blamed and words in hang.message


def by_rank(*entries, groups=None):
    return {rank: [dump(own, groups)] for rank, own in enumerate(entries) if own is not None}


def on_gloo(entries):
    return [each | {"profiling_name": "gloo:all_reduce", "state": "scheduled"} for each in entries]


@pytest.mark.parametrize(
    ("collectives", "blamed", "words"),
    [
        ([issued(4, 3), issued(4), issued(4, 1)], 1, "has not issued collective 5"),
        # Rank 1 is late in group 0 only because it waits for rank 2 in group 1.
        (
            [issued(4, 1), issued(4) + issued(2, 1, group="1"), issued(2, group="1")],
            2,
            "not issued",
        ),
        ([issued(4, 1)] * 3, None, "Every rank is waiting"),
    ],
)
def test_on_gpus_the_sequence_numbers_decide(collectives, blamed, words):
    stacks = dict.fromkeys(range(3), stack("/my/model.py"))  # each waits in loss.item()
    hang = diagnose_hang(by_rank(*collectives), stacks)
    assert hang.rank == blamed and words in hang.message


def test_a_rank_in_a_receive_that_gloo_does_not_record_is_not_blamed():
    dumps = by_rank(on_gloo(issued(4, 1)), on_gloo(issued(4)), on_gloo(issued(4)))
    stacks = {0: stack(IN_TORCH), 1: stack(IN_TORCH, 2), 2: stack("/my/model.py")}
    assert diagnose_hang(dumps, stacks).culprit_ranks == [2]


@pytest.mark.parametrize(
    ("name", "unfinished", "is_mismatch"),
    [("all_reduce", 1, True), ("all_to_all", 1, False), ("all_reduce", 0, False)],
)
def test_sizes_may_differ_where_the_collective_allows_it(name, unfinished, is_mismatch):
    own = (issued(1 - unfinished, unfinished, name=name, elements=n) for n in (1, 2))
    assert bool(diagnose_mismatch(by_rank(*own))) == is_mismatch


def batch(number, state):
    """As NCCL records a batched send: the send never completes, and the entry after it does."""
    fields = {"group": "1", "is_p2p": True, "p2p_seq_id": number, "pg_id": 1}
    return [
        entry(0, "scheduled", name="send 0->1", **fields),
        entry(0, state, name="coalesced", **fields),
    ]


FINISHED_BATCHES = [each for number in range(1, 300) for each in batch(number, "completed")]


def test_a_hung_stage_is_blamed_though_its_batched_sends_stay_scheduled():
    dumps = by_rank(FINISHED_BATCHES + batch(300, "scheduled"), FINISHED_BATCHES)
    stacks = {0: stack("/my/train.py"), 1: stack("/my/model.py", 7)}
    hang = diagnose_hang({rank: [trimmed(own)] for rank, (own,) in dumps.items()}, stacks)
    assert hang.culprit_ranks == [1] and "model.py:7" in hang.message


def test_a_sends_peer_is_a_rank_within_its_group_even_if_only_active_entries_are_dumped():
    dumps = by_rank([], [], batch(300, "scheduled"), FINISHED_BATCHES[::2], groups={"1": [2, 3]})
    status = {"last_enqueued_collective": "299", "last_completed_collective": "299"}
    dumps[3][0]["pg_status"] = {"1": status}
    hang = diagnose_hang(dumps)
    assert (hang.culprit_ranks, hang.collective) == ([3], "send")


@pytest.mark.parametrize("seed", range(60))
def test_in_a_mesh_a_rank_that_only_waits_is_never_blamed(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([2, 3]) for _ in range(3)]
    axes = [axis for _ in range(10) for axis in chance.sample(range(3), 3)]
    culprit, lost = chance.sample(range(sizes[0] * sizes[1] * sizes[2]), 2)
    dumps = hung_mesh(sizes, axes, {culprit: chance.randrange(12)}, chance.choice([0, 5]))

    def without(*ranks):
        return diagnose_hang({rank: own for rank, own in dumps.items() if rank not in ranks})

    assert without().culprit_ranks == without(lost).culprit_ranks == [culprit]
    assert (without(culprit).culprit_ranks, without(culprit).cause) == ([culprit], "no_dump")
    both = without(culprit, lost)
    assert not both.culprit_ranks and both.suspect_ranks == sorted([culprit, lost])


def test_a_lost_dump_is_not_blamed_if_its_rank_may_be_waiting_for_an_idle_one():
    dumps = by_rank(issued(2, 1, group="1"), None, issued(2, group="2"))
    dumps[0][0]["pg_config"]["1"] = {"ranks": "[0, 1]"}
    dumps[2][0]["pg_config"]["2"] = {"ranks": "[1, 2]"}
    hang = diagnose_hang(dumps)
    assert (hang.culprit_ranks, hang.suspect_ranks) == ([], [1, 2])


def test_ranks_that_wait_for_each_other_are_a_deadlock_whoever_is_missing():
    first, second = issued(1, 1, group="1"), issued(1, 1, group="2")
    groups = {"1": [0, 1], "2": [0, 1], "3": [2, 3]}
    own = second[:1] + first, first[:1] + second, issued(1, 1, group="3")
    hang = diagnose_hang(by_rank(*own, groups=groups))
    assert (hang.cause, hang.culprit_ranks, hang.missing_ranks) == ("deadlock", [], [3])


def test_a_rank_that_never_completes_what_its_peers_did_is_blamed():
    hang = diagnose_hang(by_rank(issued(5, 1), issued(4, 2), issued(5, 1)))
    assert (hang.cause, hang.culprit_ranks, hang.sequence_number) == ("not_completed", [1], 5)


def test_a_collective_that_nccl_retired_after_a_timeout_is_unfinished():
    timed_out = [*issued(4), entry(5, "started", retired=True)]
    assert diagnose_hang(by_rank(timed_out, issued(4))).culprit_ranks == [1]


def test_a_healthy_job_has_no_culprit_whatever_its_dumps_lack():
    late = [each | {"record_id": 9000} for each in on_gloo(issued(5, group="1"))]
    wrapped = by_rank(on_gloo(issued(3)) + late, late)
    written_earlier = by_rank(on_gloo(issued(90)), on_gloo(issued(40)))
    one_backend = {0: [dump(on_gloo(issued(3))), dump(issued(7))], 1: [dump(issued(7))]}
    for dumps in (wrapped, written_earlier, one_backend, by_rank(issued(3), None, issued(3))):
        assert diagnose_hang(dumps).cause == "none"


def test_a_ranks_two_trimmed_dumps_fit_in_a_sockets_buffer():
    frames = [{"filename": "/my/model.py", "line": 1, "name": "f"}] * 50
    entries = [
        entry(n << 20, group=str(n % 300), pg_id=n % 300, record_id=n << 20, frames=frames)
        | {"input_sizes": [[n, 4096]] * 100}
        for n in range(2000)
    ]
    data = pickle.dumps([trimmed(dump(entries)), trimmed(dump(entries))])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        assert ours.send(data) == len(data)
