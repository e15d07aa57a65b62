"""Short text descriptions of jobs."""

from collections import Counter
from collections.abc import Sequence

from expbench.config.schema import Job
from expbench.launch.task import task_of
from expbench.results.collection import label
from expbench.results.directory import RunDirectory
from expbench.results.metrics import VERDICTS
from expbench.results.schema import Error, Result
from expbench.results.units import counted


def describe_place(result: Result) -> str:
    job = result.job
    is_remote = job.cluster.name not in ("local", "external")
    why = f", cluster.gpus_per_node={job.cluster.gpus_per_node}" if is_remote else ""
    return f"{job.device} (cluster={job.cluster.name}{why})"


def describe_error(result: Result, directory: RunDirectory) -> str:
    assert result.error is not None
    if (rank := result.error.rank) is None:
        return f"{result.status}: {result.error.message}"
    job = result.job
    # The ranks that a script starts share its output.
    log = directory.log_file(0 if job.processes == 1 or job.script.is_started_once else rank)
    return f"{result.status} on rank {rank}: {result.error.message}\n  Its log is {log}"


def without_general_fix(text: str, job: Job) -> str:
    """An out-of-memory error without its advice, for where better advice follows."""
    return text.replace(f"\n  {task_of(job).out_of_memory_fix(job)}", "")


def job_name(result: Result, keys: Sequence[str]) -> str:
    return f"{result.name} ({label(result, keys)})" if keys else result.name


def percent_range(ratios: tuple[float, float]) -> str:
    return f"{ratios[0] - 1:+.1%} to {ratios[1] - 1:+,.1%}"


def with_rank(error: Error) -> str:
    return error.message if error.rank is None else f"rank {error.rank}: {error.message}"


def error_summary(error: Error) -> str:
    return with_rank(error).partition("\n")[0]


def status_counts(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def abridged(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    return separator.join(items if len(items) <= limit else [*items[:limit], "..."])


def describe_workload(result: Result) -> str:
    job, text = result.job, result.job.model.label
    shape = next(iter(result.model.sample_shapes or []), [])
    if len(shape) == 1 and result.model.tokens_per_sample:
        text += f" at sequence length {shape[0]}"
    elif shape:
        text += f" with samples of shape {' x '.join(map(str, shape))}"
    if job.train.mode == "full" and job.train.optimizer == "none":
        text += ", without an optimizer"
    return text if job.train.mode == "full" else f"{text}, train.mode={job.train.mode}"


def describe_revision(result: Result) -> str:
    assert result.revision is not None
    return f"{result.revision.commit[:8]} ({result.revision.subject[:72]})"


def describe_job(result: Result) -> str:
    job = result.job
    ranks = counted(job.processes, f"{job.device} rank")
    if (per_node := job.cluster.ranks_per_node) and per_node < job.processes:
        ranks += f", up to {per_node} per node"
    return task_of(job).describe(job, ranks)


def describe_verification(result: Result) -> str:
    found = result.verification
    assert found is not None
    errors = {
        "loss": found.max_loss_error,
        "gradients": found.max_grad_error,
        "parameters": found.max_parameter_error,
    }
    sizes = ", ".join(f"{name} {error:.1e}" for name, error in errors.items() if error is not None)
    return f"{VERDICTS[found.passed]} (largest errors: {sizes})"
