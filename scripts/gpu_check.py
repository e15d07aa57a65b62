"""Checks expbench on a machine with one GPU and no network, in under ten minutes.

It needs only the standard library. It installs this checkout into a temporary environment that
also sees the machine's own packages, and takes any that are missing from a folder of wheels.
Exit status: 0 if every check passes, 1 if one does not, and 2 if there is no GPU.
"""

import argparse
import json
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[1]
NCCL_TESTS = ROOT / "tests/ranks/test_gpu_ranks.py"
TIME_LIMIT_S = 570
STOP_TIMEOUT_S = 5
GPU_TOOLS = ("nvidia-smi", "rocm-smi", "amd-smi", "xpu-smi")
ASK_PROFILE = (
    "import sys; from expbench.config.profiles import profile_of; "
    "print(getattr(profile_of(sys.argv[1]), 'name', ''))"
)
ASK_TORCH = "import torch; exit(not (torch.cuda.is_available() or torch.xpu.is_available()))"


class CheckFailed(Exception):
    pass


@dataclass
class Session:
    python: Path
    output: Path
    on_cpu: bool
    deadline: float

    def run(self, log_name: str, *arguments: object) -> str:
        """Runs Python in the output folder. Returns its standard output, which is also logged."""
        log = self.output / f"{log_name}.log"
        command = [str(self.python), "-P", *map(str, arguments)]
        with log.open("w") as stdout, log.with_suffix(".err").open("w") as stderr:
            process = subprocess.Popen(
                command, cwd=self.output, stdout=stdout, stderr=stderr, process_group=0
            )
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise CheckFailed(f"it ran out of time: see {log.name}") from None
        finally:
            stop(process)
        require(status == 0, f"exit status {status}: see {log.stem}.log and .err")
        return log.read_text()

    def sweep(self, name: str, *overrides: str) -> list[dict[str, Any]]:
        device = "device=cpu" if self.on_cpu else "device=auto"
        self.run(name, "-m", "expbench", "-m", device, *overrides, f"hydra.sweep.dir={name}")
        files = sorted((self.output / name).glob("*/result.json"))
        results = [json.loads(file.read_text()) for file in files]
        statuses = [result["status"] for result in results]
        require(set(statuses) == {"ok"}, f"its jobs are {statuses}: see {name}.log")
        return results


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts it first, so that pytest still prints the failures that it has seen."""
    with suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(STOP_TIMEOUT_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


def llama(session: Session, name: str, *overrides: str) -> str:
    size = ["model.size=1b"]
    if session.on_cpu:  # a CPU has no known peak
        size = ["model.args.layers=1", "train.seq_len=16", "cluster.peak_tflops=10"]
    common = ["world_size=1", "train.precision=bf16", "train.steps=10", "repeats=2"]
    (result,) = session.sweep(name, "model=llama", *size, *common, *overrides)
    mfu, peak = result["throughput"]["mfu"], result["memory"]["peak_bytes"]
    require(mfu and mfu < 1, f"MFU is {mfu}: if the GPU's peak is unknown, add it to devices.py")
    # fp32 weights, gradients and Adam's two moments.
    require(peak > 16 * result["model"]["parameters"], f"a peak of {peak} bytes is too low")
    text = (
        f"{result['step_ms']['mean']:.1f} ms a step, "
        f"{result['throughput']['tokens_per_s']:,.0f} tokens/s, MFU {mfu:.1%}, "
        f"peak {peak / 2**30:.1f} GiB on {result['environment']['device']}"
    )
    if joules := result["energy"]["joules_per_step"]:
        text += f", {joules:.1f} J a step"
    cold_s = result["compile"]["cold_s"]
    return f"{text}, compiled in {cold_s:.0f} s" if cold_s else text


def llama_eager(session: Session) -> str:
    return llama(session, "llama_eager", "profiler=trace")


def trace_analysis(session: Session) -> str:
    printed = session.run("trace_analysis", "-m", "expbench", "analyze", "llama_eager/0", "--json")
    (rank,) = json.loads(printed)["ranks"]
    require(rank["device"] == ("cpu" if session.on_cpu else "gpu"), "the trace has no kernels")
    require(len(rank["steps"]) == 3, f"it found {len(rank['steps'])} of 3 steps")
    compute_ms = rank["compute_us"] / 3000
    return f"{compute_ms:.1f} ms of compute a step; top: {rank['top_operators'][0]['name'][:60]}"


def prediction(session: Session) -> str:
    """Predicts the first check's job from the GPU's built-in profile, with no anchor."""
    file = session.output / "llama_eager/0/result.json"
    require(file.exists(), "llama_eager left no result")
    return predicted_against_measured(session, "prediction", json.loads(file.read_text()))


def script_prediction(session: Session) -> str:
    """Measures a script that is written for CUDA, and predicts it without weights."""
    size = "--width=2048 --layers=8 --vocabulary=32000 --rows=8 --length=2048 --bf16"
    script = [f"script.path={ROOT / 'tests/support/scripts/for_cuda.py'}", "world_size=1"]
    script += [] if session.on_cpu else [f"script.args='{size}'"]
    (result,) = session.sweep("script", *script, "repeats=1", "train.steps=10", "profiler=none")
    return predicted_against_measured(session, "script_prediction", result)


def predicted_against_measured(session: Session, log_name: str, result: dict[str, Any]) -> str:
    device = result["environment"]["device"]
    name = session.run("profile", "-c", ASK_PROFILE, device).strip()
    hardware = [f"hardware={name}"] if name else []
    if session.on_cpu:
        hardware = ["hardware=h100", "hardware.device=cpu"]
    require(hardware, f"{device} has no profile: add one to conf/hardware")
    overrides = [f"{key}={value}" for key, value in result["overrides"].items()]
    printed = session.run(log_name, "-m", "expbench", "predict", *overrides, *hardware, "--json")
    (job,) = json.loads(printed)["jobs"]
    step_ms, (low, high) = result["step_ms"]["mean"], job["step_ms_range"]
    memory = job["peak_bytes"] / result["memory"]["peak_bytes"]
    text = f"{job['step_ms'] / step_ms:.2f} of the measured time, and {memory:.3f} of the memory"
    require(abs(memory - 1) < 0.1 and (session.on_cpu or low <= step_ms <= high), text)
    return text


def pytest(session: Session, name: str, files: list[Path], marks: str, workers: int) -> str:
    processes = 0 if session.on_cpu else min(workers, os.cpu_count() or 1)
    options = ["-v", "-rfEP", f"-n{processes}", "-m", marks, "--durations=10"]
    # A run that is out of time may be killed before its summary.
    options += ["--instafail", "-p", "no:cacheprovider", f"--basetemp={name}"]
    printed = session.run(name, "-m", "pytest", *files, *options)
    ending = printed.splitlines()[-1].strip("= ")
    require(session.on_cpu or "passed" in ending, "every test was skipped")
    return ending


def files_for_one_gpu() -> list[Path]:
    """Only those with the marker: others may import what the machine lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [file for file in files if file != NCCL_TESTS and "mark.gpu" in file.read_text()]


def gpu_tests(session: Session) -> str:
    return pytest(session, "gpu_tests", files_for_one_gpu(), "gpu and not quiet", workers=8)


def exclusive_gpu_tests(session: Session) -> str:
    """These time the GPU or fill its memory, so they run one at a time."""
    return pytest(session, "exclusive_gpu_tests", files_for_one_gpu(), "gpu and quiet", workers=0)


def nccl_tests(session: Session) -> str:
    return pytest(session, "nccl_tests", [NCCL_TESTS], "gpu", workers=5)


def tune(session: Session) -> str:
    job = ["model.size=1b", "model.args.layers=2", "train.global_batch_size=8", "budget_s=50"]
    job += ["train.precision=bf16", "compiler=eager"]
    if session.on_cpu:
        job = ["device=cpu", "train.microbatches=1,2", "train.steps=2", "repeats=2", "verify=false"]
    arguments = [*job, "world_size=1", "hydra.sweep.dir=tune", "--json"]
    answer = json.loads(session.run("tune", "-m", "expbench", "tune", *arguments))
    require(answer["measured"] > 1, "it compared no set-ups")
    gain = f"{answer['gain']['ratio']:.2f}x the start" if answer["gain"] else "the start won"
    counts = f"{answer['measured']} of {answer['candidates']} set-ups in {answer['spent_s']:.0f} s"
    return f"{counts}; {gain}; verified: {answer['verified']}"


def script_tune(session: Session) -> str:
    device = "cpu" if session.on_cpu else "cuda"
    script = (
        ROOT / "tests/support/scripts/changeable.py",
        f"device={device}",
        "recomputes",
        "block_ms=10",
    )
    job = [
        "budget_s=90",
        "world_size=1",
        f"script.path={script[0]}",
        f"script.args={' '.join(script[1:])}",
    ]
    if session.on_cpu:
        job += [
            "device=cpu",
            "train.steps=3",
            "repeats=2",
            "compiler=eager",
            "cluster.threads_per_rank=1",
            "train.manual_gc=false",
            "cluster.keep_memory=false",
            "train.fused_optimizer=false",
            "data.workers=0",
            "train.channels_last=false",
        ]
    printed = session.run(
        "script_tune", "-m", "expbench", "tune", *job, "hydra.sweep.dir=script_tune", "--json"
    )
    answer = json.loads(printed)
    wrong = [each["error"] for each in answer["ruled_out"] if each["reason"] != "too_long"]
    require(not wrong, f"a change failed: {wrong}")
    require(answer["verified"] and answer["gain"], "it found no change, or did not check it")
    session.run(
        "export", "-m", "expbench", "export", answer["best"]["folder"], "--output=speedups.py"
    )
    require("loss" in session.run("speedups", "speedups.py", *script, "steps=4"), "it took no step")
    tried = [key for each in answer["changes"] for key in each["overrides"]]
    return f"{answer['gain']['ratio']:.2f}x the untouched script; it tried {', '.join(tried)}"


def watch(session: Session) -> str:
    """The job raises if anything synchronizes the device in its forward pass or its update."""
    device = "cpu" if session.on_cpu else "cuda"
    job = ROOT / "tests/support/scripts/watched.py", f"device={device}", "out=watch", "step_s=0.06"
    session.run(
        "watch", "-m", "expbench", "watch", "hydra.run.dir=watch", "--", session.python, *job
    )
    run = json.loads(session.run("watched", "-m", "expbench", "analyze", "watch", "--json"))
    require(run["steps"] == 30 and run["traces"], f"it saw {run['steps']} of 30 steps, or no trace")
    require(run["speed"]["tokens_per_s"], "no count of tokens came from the device")
    folder = f"watch/{run['traces'][0]['folder']}"
    printed = session.run("watch_trace", "-m", "expbench", "analyze", folder, "--json")
    (rank,) = json.loads(printed)["ranks"]
    require(rank["device"] == ("cpu" if session.on_cpu else "gpu"), "the trace has no kernels")
    return f"30 steps recorded, and {len(rank['steps'])} traced"


def out_of_memory(session: Session) -> str:
    """A watched job asks for 1 GiB in its fourth step, under a limit of 400 MiB."""
    script = ROOT / "tests/support/scripts/hungry.py"
    job = [session.python, script, "request", 3, "caught", *([] if session.on_cpu else ["cuda"])]
    with suppress(CheckFailed):  # the job has to fail
        session.run("hungry", "-m", "expbench", "watch", "hydra.run.dir=hungry", "--", *job)
    run = json.loads(session.run("out_of_memory", "-m", "expbench", "analyze", "hungry", "--json"))
    memory = run["memory"]
    require(memory, "the job left no snapshot: see hungry.log and .err")
    require(memory["device"] == ("cpu" if session.on_cpu else "cuda:0"), "it is of another device")
    request, held = memory["oom_request_bytes"], memory["by_category"]
    require(request == 2**30, f"the request is given as {request} bytes")
    moments = held["optimizer_state"] / (held["parameters"] or 1)
    require(abs(moments - 2) < 0.01, f"optimizer state is {moments:.2f} times the parameters")
    lines = script.read_text().splitlines()
    sites = {lines[x["line"] - 1].rpartition("# ")[2]: x["bytes"] for x in memory["top_sites"]}
    require(
        sites.get("hidden") == 16 * 2**20, f"its hidden layers hold {sites.get('hidden')} bytes"
    )
    require(memory["capacity_bytes"], "its capacity is unknown")
    return (
        f"{memory['held_bytes'] / 2**20:.0f} MiB held of {memory['capacity_bytes'] / 2**20:.0f}, "
        f"of which {held['unknown'] / 2**20:.0f} unknown"
    )


def llama_compiled(session: Session) -> str:
    compiler = "compiler=aot_eager" if session.on_cpu else "compiler=inductor"
    return llama(session, "llama_compiled", compiler, "profiler=none")


def gloo_on_one_gpu(session: Session) -> str:
    """In bf16, so that grouped matrix products and torch's ring attention run."""
    settings = ["cluster.share_gpus=true", "world_size=2", "verify=true", "repeats=1"]
    settings += ["model.args.layers=1", "train.seq_len=32", "train.steps=2", "train.warmup=1"]
    model = "model=moe", "model.args.routing=skewed", "train.precision=bf16", "profiler=none"
    settings += ["model.args.vocab_size=64", "train.batch_size=2"]
    results = session.sweep("gloo_on_one_gpu", "parallelism=fsdp,ep,cp", *model, *settings)
    for result in results:
        require("gloo" in result["environment"]["backend"], "the ranks did not use gloo")
        require(result["verification"]["passed"], "verification did not pass")
    error = max(result["verification"]["max_grad_error"] for result in results)
    return f"fsdp, ep and cp verified, with gradient errors up to {error:.0e}"


Check = Callable[[Session], str]
# The most important first. Each has a limit in seconds, so that a hang does not cost the others.
CHECKS: dict[Check, float] = {
    llama_eager: 120,
    trace_analysis: 30,
    prediction: 60,
    script_prediction: 90,
    watch: 60,
    out_of_memory: 60,
    nccl_tests: 240,
    gpu_tests: 180,
    exclusive_gpu_tests: 200,
    tune: 80,
    script_tune: 120,
    llama_compiled: 150,
    gloo_on_one_gpu: 90,
}


def run_checks(session: Session, checks: Mapping[Check, float]) -> bool:
    """Reports each check as it ends, on standard output and in summary.txt."""

    def report(line: str) -> None:
        print(line, flush=True)
        with (session.output / "summary.txt").open("a") as summary:
            print(line, file=summary)

    has_passed, left = True, []
    for check, limit_s in checks.items():
        started = time.monotonic()
        deadline = min(started + limit_s, session.deadline)
        try:
            require(started < deadline, "no time was left")
            verdict, detail = "passed", check(replace(session, deadline=deadline))
        except CheckFailed as failure:
            verdict, detail, has_passed = "FAILED", str(failure), False
            if time.monotonic() >= session.deadline:
                left.append(check.__name__)
        report(f"{verdict} {check.__name__} ({time.monotonic() - started:.0f} s): {detail}")
    if left:
        report(f'Time ran out. For the rest: make gpu-check CHECKS="{" ".join(left)}"')
    return has_passed


def install(folder: Path, wheels: Path) -> Path:
    """Returns the new environment's Python."""
    venv.create(folder, symlinks=True)
    # --system-site-packages would not see the packages of a virtual environment that runs this.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "machine.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin/python"
    offline = ["--quiet", "--no-index", "--find-links", str(wheels)]
    if subprocess.run(
        [python, "-m", "pip", "install", *offline, f"{ROOT}[float8,lora,test]"]
    ).returncode:
        raise CheckFailed(f"Cannot install expbench offline: add the missing wheels to {wheels}.")
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--output", type=Path, help="a new folder; by default one in outputs/")
    parser.add_argument(
        "--on-cpu", action="store_true", help="rehearse at tiny size, with this Python's expbench"
    )
    names = [check.__name__ for check in CHECKS]
    parser.add_argument("--checks", nargs="+", choices=names, default=names, metavar="NAME")
    args = parser.parse_args()
    checks = {check: limit for check, limit in CHECKS.items() if check.__name__ in args.checks}
    output = args.output or ROOT / "outputs" / time.strftime("gpu-check_%Y-%m-%d_%H-%M-%S")
    deadline = time.monotonic() + TIME_LIMIT_S
    try:
        require(not output.exists(), f"{output} exists already: name a new folder.")
        has_tool = any(map(shutil.which, GPU_TOOLS))
        require(
            has_tool or args.on_cpu, f"There is no GPU: none of {', '.join(GPU_TOOLS)} is here."
        )
        with tempfile.TemporaryDirectory(prefix="expbench-") as scratch:
            python = Path(sys.executable)
            if not args.on_cpu:
                python = install(Path(scratch), args.wheels.absolute())
                sees_gpu = subprocess.run([python, "-c", ASK_TORCH]).returncode == 0
                require(sees_gpu, "There is no GPU that torch can use.")
            output.mkdir(parents=True)
            has_passed = run_checks(
                Session(python, output.absolute(), args.on_cpu, deadline), checks
            )
    except CheckFailed as problem:
        print(problem, file=sys.stderr)
        return 2
    print(f"Results are in {output}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
