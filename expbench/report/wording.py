"""Jobs as short pieces of text."""

from typing import Any

from expbench.report.units import counted
from expbench.results.directory import RunDirectory
from expbench.results.schema import Result

VERDICTS = {True: "passed", False: "failed", None: "lossy"}


def describe_place(result: Result) -> str:
    cluster = result.config["cluster"]
    is_remote = cluster["name"] not in ("local", "external")
    why = f", cluster.gpus_per_node={cluster['gpus_per_node']}" if is_remote else ""
    return f"{result.config['device']} (cluster={cluster['name']}{why})"


def describe_error(result: Result, directory: RunDirectory) -> str:
    assert result.error is not None
    if (rank := result.error.rank) is None:
        return f"{result.status}: {result.error.message}"
    log = directory.log_file(rank)
    return f"{result.status} on rank {rank}: {result.error.message}\n  Its log is {log}"


def describe_workload(result: Result) -> str:
    name, mode = _model(result.config), result.config["train"]["mode"]
    shape = " x ".join(map(str, next(iter(result.model.input_shapes or ()), [])[1:]))
    return name + f", samples of {shape}" * bool(shape) + f", up to {mode}" * (mode != "full")


def describe_job(result: Result) -> str:
    config = result.config
    ranks = counted(config["world_size"], config["device"] + " rank")
    if per_node := config["cluster"]["ranks_per_node"]:
        ranks += f", up to {per_node} a node" if per_node < config["world_size"] else ""
    if config["task"] == "collectives":
        return f"{', '.join(config['collectives']['ops'])} on {ranks}"
    model, train = config["model"], config["train"]
    shape = str(train["batch_size"])
    if train["seq_len"] and any(size["cpu"]["seq_len"] for size in model["sizes"].values()):
        shape += f" x {train['seq_len']}"
    return (
        f"{_model(config)}, {_parallelism(config)}, {config['compiler']['name']}, "
        f"{train['precision']}, {ranks}, batch {shape} per rank"
    )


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


def _model(config: dict[str, Any]) -> str:
    model = config["model"]
    return f"{model['name']} {model['size']}" if model["sizes"] else model["name"]


def _parallelism(config: dict[str, Any]) -> str:
    options = config["parallelism"]
    axes = [f"{axis}={options[axis]}" for axis in ("pp", "tp") if options[axis] != 1]
    if options["pp"] != 1:
        axes += [options["schedule"], counted(config["train"]["microbatches"], "microbatch")]
    return f"{options['name']} ({', '.join(axes)})" if axes else options["name"]
