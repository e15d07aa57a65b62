"""Checks expbench on a machine with one GPU and no network, in under ten minutes.

It needs only the standard library. It installs this checkout into a temporary environment that
also sees the machine's own packages, and takes any that are missing from a folder of wheels.
Exit status: 0 if every check passes, 1 if one does not, and 2 if there is no GPU.
"""

import argparse
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[1]
TIME_LIMIT_S = 570
GPU_TOOLS = ("nvidia-smi", "rocm-smi", "amd-smi", "xpu-smi")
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
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise CheckFailed("no time was left")
        command = [str(self.python), "-P", *map(str, arguments)]
        with log.open("w") as stdout, log.with_suffix(".err").open("w") as stderr:
            try:
                done = subprocess.run(
                    command, cwd=self.output, stdout=stdout, stderr=stderr, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                raise CheckFailed(f"it ran out of time: see {log.name}") from None
        require(done.returncode == 0, f"exit status {done.returncode}: see {log.stem}.log and .err")
        return log.read_text()

    def sweep(self, name: str, *overrides: str) -> list[dict[str, Any]]:
        device = "device=cpu" if self.on_cpu else "device=auto"
        self.run(name, "-m", "expbench", "-m", device, *overrides, f"hydra.sweep.dir={name}")
        files = sorted((self.output / name).glob("*/result.json"))
        results = [json.loads(file.read_text()) for file in files]
        statuses = [result["status"] for result in results]
        require(set(statuses) == {"ok"}, f"its jobs are {statuses}: see {name}.log")
        return results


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
    require(mfu and mfu < 1, f"MFU is {mfu}: if the GPU's peak is unknown, add it to peaks.py")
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
    result = json.loads(file.read_text())
    device, profiles = result["environment"]["device"], sorted((ROOT / "conf/hardware").iterdir())
    names = {file.stem: re.findall(r"device_name: (.*)", file.read_text())[0] for file in profiles}
    hardware = [f"hardware={name}" for name, part in names.items() if part in device]
    if session.on_cpu:
        hardware = ["hardware=h100", "hardware.device=cpu"]
    require(hardware, f"{device} has no profile: add one to conf/hardware")
    overrides = [f"{key}={value}" for key, value in result["overrides"].items()]
    printed = session.run(
        "prediction", "-m", "expbench", "predict", *overrides, *hardware, "--json"
    )
    (job,) = json.loads(printed)["jobs"]
    step_ms, (low, high) = result["step_ms"]["mean"], job["step_ms_range"]
    memory = job["peak_bytes"] / result["memory"]["peak_bytes"]
    text = f"{job['step_ms'] / step_ms:.2f} of the measured time, and {memory:.3f} of the memory"
    require(abs(memory - 1) < 0.1 and (session.on_cpu or low <= step_ms <= high), text)
    return text


def pytest(session: Session, name: str, marks: str, workers: int) -> str:
    options = ["-v", f"-n{workers}", "-m", marks, "--durations=5", "-p", "no:cacheprovider"]
    printed = session.run(name, "-m", "pytest", ROOT / "tests/test_gpu.py", *options)
    ending = printed.splitlines()[-1].strip("= ")
    require(session.on_cpu or "passed" in ending, "every test was skipped")
    return ending


def gpu_tests(session: Session) -> str:
    return pytest(session, "gpu_tests", "gpu and not quiet", min(6, os.cpu_count() or 1))


def exclusive_gpu_tests(session: Session) -> str:
    """These time the GPU or fill its memory, so they run one at a time."""
    return pytest(session, "exclusive_gpu_tests", "gpu and quiet", workers=0)


def llama_compiled(session: Session) -> str:
    compiler = "compiler=aot_eager" if session.on_cpu else "compiler=inductor"
    return llama(session, "llama_compiled", compiler, "profiler=none")


def two_ranks_on_one_gpu(session: Session) -> str:
    settings = ["cluster.share_gpus=true", "world_size=2", "verify=true", "repeats=1"]
    settings += ["model.args.layers=2", "train.seq_len=32", "train.steps=5"]
    results = session.sweep("two_ranks", "parallelism=ddp,fsdp", *settings)
    for result in results:
        require("gloo" in result["environment"]["backend"], "the ranks did not use gloo")
        require(result["verification"]["passed"], "verification did not pass")
    error = max(result["verification"]["max_grad_error"] for result in results)
    return f"ddp and fsdp verified, with gradient errors up to {error:.0e}"


def experts_and_context(session: Session) -> str:
    """In bf16, so that grouped matrix products and torch's ring attention run."""
    settings = ["cluster.share_gpus=true", "world_size=2", "verify=true", "repeats=1"]
    settings += ["model.args.layers=1", "train.seq_len=32", "train.steps=2", "train.warmup=1"]
    model = "model=moe", "model.args.routing=skewed", "train.precision=bf16", "profiler=none"
    settings += ["model.args.vocab_size=64", "train.batch_size=2"]
    results = session.sweep("experts_and_context", "parallelism=ep,cp", *model, *settings)
    require(all(each["verification"]["passed"] for each in results), "verification did not pass")
    error = max(result["verification"]["max_grad_error"] for result in results)
    return f"ep and cp verified, with gradient errors up to {error:.0e}"


# The most important first, in case time runs out.
CHECKS: list[Callable[[Session], str]] = [
    llama_eager,
    trace_analysis,
    prediction,
    exclusive_gpu_tests,
    gpu_tests,
    llama_compiled,
    two_ranks_on_one_gpu,
    experts_and_context,
]


def run_checks(session: Session, checks: Sequence[Callable[[Session], str]]) -> bool:
    """Reports each check as it ends, on standard output and in summary.txt."""
    has_passed = True
    for check in checks:
        started = time.monotonic()
        try:
            verdict, detail = "passed", check(session)
        except CheckFailed as failure:
            verdict, detail, has_passed = "FAILED", str(failure), False
        line = f"{verdict} {check.__name__} ({time.monotonic() - started:.0f} s): {detail}"
        print(line, flush=True)
        with (session.output / "summary.txt").open("a") as summary:
            print(line, file=summary)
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
        [python, "-m", "pip", "install", *offline, f"{ROOT}[float8,test]"]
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
    args = parser.parse_args()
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
                Session(python, output.absolute(), args.on_cpu, deadline), CHECKS
            )
    except CheckFailed as problem:
        print(problem, file=sys.stderr)
        return 2
    print(f"Results are in {output}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
