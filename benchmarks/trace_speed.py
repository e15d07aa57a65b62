"""`expbench analyze` against Holistic Trace Analysis, each timed as a whole process.

    python benchmarks/trace_speed.py [TRACE]

TRACE is a GPU trace, whose steps are repeated to reach each size. The default is a synthetic trace.

Targets: 15 times faster than HTA at both sizes; at most a third of HTA's memory at the smaller, and
less memory than the uncompressed file at the larger; and time that grows linearly with the size.
"""

import gzip
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measuring import EXPBENCH, PEERS, judge, run

EVENTS, ROUNDS, LARGE_ROUNDS = 100_000, 5, 3
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_comm_comp_overlap(visualize=False), analysis.get_temporal_breakdown(visualize=False)
"""


def made_up_step() -> Iterator[dict]:
    chance = random.Random(0)
    host = {"ph": "X", "pid": 100, "tid": 100}
    yield host | {
        "cat": "user_annotation",
        "name": "ProfilerStep#1",
        "ts": 0,
        "dur": 200_000,
        "args": {},
    }
    for number in range(1, 2000):
        at, ids = 100.0 * number, {"External id": number, "correlation": number}
        name, stream = (
            (f"void kernel_{number % 97}<float>(float*)", 7)
            if number % 200
            else ("ncclKernel_AllReduce", 20)
        )
        for depth in range(4):
            operator = {"cat": "cpu_op", "name": f"aten::op{chance.randrange(60)}"}
            yield (
                host
                | operator
                | {"ts": at + depth, "dur": 60 - 2 * depth, "args": {"External id": number}}
            )
        yield host | {
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "ts": at + 9,
            "dur": 8,
            "args": ids,
        }
        facts = ids | {"device": 0, "stream": stream, "grid": [8, 1, 1], "block": [544, 1, 1]}
        kernel = {"cat": "kernel", "name": name, "ts": at + 30, "dur": chance.uniform(5, 95)}
        yield {"ph": "X", "pid": 0, "tid": stream, **kernel, "args": facts}
        for phase in "sf":
            yield host | {"ph": phase, "cat": "ac2g", "name": "ac2g", "id": number, "ts": at + 9}


def repeated(events: list[dict], count: int) -> Iterator[dict]:
    span = max(event["ts"] + event.get("dur", 0) for event in events) - min(
        event["ts"] for event in events
    )
    for copy in range(-(-count // len(events))):
        for event in events:
            moved = event | {"ts": round(event["ts"] + copy * span, 3)}
            if "correlation" in event.get("args", ()):
                moved["args"] = event["args"] | {
                    "correlation": event["args"]["correlation"] + copy * 10**7
                }
            if event["name"].startswith("ProfilerStep#"):
                moved["name"] = f"ProfilerStep#{int(event['name'][13:]) + 100 * copy}"
            yield moved


def write(folder: Path, count: int) -> None:
    events = list(made_up_step())
    if sys.argv[1:]:
        events = json.loads(gzip.decompress(Path(sys.argv[1]).read_bytes()))["traceEvents"]
    folder.mkdir()
    with gzip.open(folder / "rank0.json.gz", "wt", compresslevel=3) as file:
        file.write('{"distributedInfo": {"rank": 0},\n"traceEvents": [')
        for number, event in enumerate(repeated(events, count)):
            file.write(",\n" * bool(number) + json.dumps(event))
        file.write("]}")


def main(scratch: Path) -> bool:
    small, large = scratch / "small", scratch / "large"
    # Write them in a subprocess, or this process's memory would count towards each child's peak.
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(write, (small, large), (EVENTS, 10 * EVENTS)))
    rounds = []
    for _ in range(ROUNDS):
        ours, theirs = run(EXPBENCH, "analyze", small), run(PEERS / "python", "-c", HTA, small)
        rounds.append((ours, theirs, run(EXPBENCH, "analyze", large)))
    at_size = [
        run(PEERS / "python", "-c", HTA, large).seconds / run(EXPBENCH, "analyze", large).seconds
        for _ in range(LARGE_ROUNDS)
    ]
    with gzip.open(large / "rank0.json.gz") as file:
        large_mib = file.seek(0, os.SEEK_END) / 2**20
    for name, last in zip(
        ("expbench", "HTA", "expbench, ten times as many"), rounds[-1], strict=True
    ):
        print(f"{name}: {last.seconds:.2f} s, {last.peak_mib:.0f} MiB")
    return all(
        [
            judge("Faster than HTA", [b.seconds / a.seconds for a, b, _ in rounds], 15),
            judge("Faster than HTA at ten times the size", at_size, 15),
            judge("Memory over HTA's", [a.peak_mib / b.peak_mib for a, b, _ in rounds], high=1 / 3),
            judge(
                "Memory over the larger file's size",
                [c.peak_mib / large_mib for *_, c in rounds],
                high=1,
            ),
            judge(
                "Time at ten times the size", [c.seconds / a.seconds for a, _, c in rounds], high=11
            ),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
