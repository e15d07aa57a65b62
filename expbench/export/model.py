"""What the script needs to know about a job's model. Finding out takes building it once."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from expbench.config.errors import ConfigError
from expbench.config.keys import updated
from expbench.config.non_finite import with_numbers
from expbench.config.references import load_reference
from expbench.config.schema import Job
from expbench.config.secret_variables import mask_for, with_secrets
from expbench.export import built_in
from expbench.export.batches import BatchCode, batch_code, default_loss_code
from expbench.export.factory import factory_code
from expbench.export.settings import refusal
from expbench.export.source import attribute, call, literal
from expbench.measure.optimizers import parameters_of
from expbench.models.blocks import block_names, part_names
from expbench.models.chunked_loss import chunker_of
from expbench.models.fine_tuning import with_fine_tuning
from expbench.models.lightning import is_lightning
from expbench.models.lora import adapter_options
from expbench.models.workload import Workload
from expbench.train.engine.optimizer import sparse_parameters
from expbench.train.engine.precision import compute_dtype, storage_dtype
from expbench.train.parallel.parameters import replace_parameters

if TYPE_CHECKING:
    from expbench.export.tensor_plan import TensorPlan


@dataclass(frozen=True)
class ModelCode:
    definitions: str  # build_model, and the imports of what a built-in model needs
    fine_tuning: list[str]  # statements that add adapters to `model`, or chunk its loss
    is_workload: bool  # whether build_model returns the user's Workload
    fields: frozenset[str]  # those of the Workload that are set
    batch: BatchCode
    make_batch: str  # of `generator`
    loss: str  # of `output` and `targets`
    init_weights: str  # of `model`
    blocks: str | None
    block_count: int
    parts: list[str]  # what a Workload.step may call by itself
    tp: "TensorPlan | None"
    is_meta: bool
    has_scalars: bool
    returns_optimizers: bool
    has_fp16_weights: bool  # among those that the optimizer updates
    has_complex_weights: bool
    has_loss_module: bool
    needs_scaler: bool


def model_code(job: Job) -> ModelCode:
    job = with_numbers(job)
    if not job.model.is_custom:
        built_in.check_builder(job)
    typed, _ = with_secrets(Job(model=updated(job.model, {"sizes": {}})))
    typed = updated(job, {"model.args": typed.model.args})
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            return _describe(load_reference(job.model.builder)(typed), job)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        reason = mask_for(typed)(f"{type(error).__name__}: {error}").strip().partition("\n")[0]
        fix = "Export from the folder and the environment that the job ran in"
        raise refusal(job.model.label, f"building it here raised {reason}", fix) from error


def _describe(workload: Workload, job: Job) -> ModelCode:
    _check(workload, job)
    is_custom = job.model.is_custom
    definitions = factory_code(job) if is_custom else built_in.model_code(workload, job)
    # The script makes these changes in parallelize, where it also initializes the adapters.
    workload = replace(with_fine_tuning(workload, job), init_weights=workload.init_weights)
    model, blocks, batch = workload.module, block_names(workload), batch_code(workload, job)
    parameters, stored = list(model.parameters()), storage_dtype(job)
    is_meta = any(tensor.is_meta for tensor in (*parameters, *model.buffers()))
    updated_as = torch.float32 if job.has_master_copy or job.model.lora.rank else stored
    trained = {updated_as or each.dtype for each in parameters if each.requires_grad}
    has_fp16_weights = torch.float16 in trained
    computes_in_fp16 = stored == torch.float16 or compute_dtype(job, model) == "fp16"
    needs_scaler = computes_in_fp16 and not has_fp16_weights and not workload.step
    if needs_scaler and (job.dims.tp > 1 or job.parallelism.data == "simple_fsdp"):
        reason = "torch's gradient scaler does not serve this parallelism"
        raise refusal("fp16", reason, "Export a job with bf16")
    return ModelCode(
        definitions=definitions,
        fine_tuning=list(_fine_tuning_lines(model, job)),
        is_workload=is_custom and batch.source != "global",
        fields=frozenset(name for name, value in vars(workload).items() if value is not None),
        batch=batch,
        make_batch=_field_call(workload, job, "batch", "BATCH_SIZE", "generator"),
        init_weights=(
            _field_call(workload, job, "init_weights", "model")
            if workload.init_weights
            else "reset_parameters(model)"
        ),
        blocks=_blocks_code(model, blocks),
        block_count=len(blocks),
        parts=[attribute("model", name) for name in part_names(model)] if workload.step else [],
        tp=_tensor_plan(workload, blocks, job) if job.dims.tp > 1 else None,
        is_meta=is_meta,
        has_scalars=any(parameter.ndim == 0 for parameter in parameters),
        has_fp16_weights=has_fp16_weights,
        has_complex_weights=any(parameter.is_complex() for parameter in parameters),
        has_loss_module=isinstance(workload.loss, nn.Module),
        needs_scaler=needs_scaler,
        # These two come last, since they may replace the parameters.
        returns_optimizers=_returns_optimizers(workload, job),
        loss=_loss_code(workload, batch, job),
    )


def _tensor_plan(workload: Workload, blocks: list[str], job: Job) -> "TensorPlan":
    from expbench.export.tensor_plan import tensor_plan  # late: it takes a second, for dynamo

    return tensor_plan(workload, blocks, job)


def _fine_tuning_lines(model: nn.Module, job: Job) -> Iterator[str]:
    if job.model.lora.rank:
        options = {name: literal(value) for name, value in adapter_options(model, job).items()}
        yield call("add_adapters", "model", **options)
    if job.train.loss_chunks > 1:
        yield call(chunker_of(model, job).__name__, "model", chunks=str(job.train.loss_chunks))


def _check(workload: Workload, job: Job) -> None:
    model = workload.module
    if is_lightning(model) or any(map(is_lightning, model.children())):
        fix = "Return a plain module from the factory"
        raise refusal("a LightningModule", "it trains through expbench's adapter", fix)
    if any(map(is_lazy, model.parameters())):
        raise refusal("lazy modules", "they have no shapes yet", "Call the model in your factory")
    if workload.step and (job.parallelism.data != "none" or job.dims.tp > 1):
        reason = "expbench works out while it runs which of the step's modules to synchronize"
        fix = "Export a job with parallelism=single, or give the Workload a loss and no step"
        raise refusal(f"Workload.step under parallelism={job.parallelism.name}", reason, fix)
    has_own = workload.optimizer or workload.optimizers
    if sparse_parameters(model) and job.train.optimizer != "sgd" and not has_own:
        fix = "Give the Workload `optimizers`, or export a job with train.optimizer=sgd"
        raise refusal("sparse embeddings", "Adam does not take their gradients", fix)


def _returns_optimizers(workload: Workload, job: Job) -> bool:
    """Whether the Workload makes a list of them. Raises if they would miss the sharded weights."""
    model, make = workload.module, workload.optimizers or workload.optimizer
    if make is None:
        return False
    earlier = set()
    if job.parallelism.shards_parameters or job.dims.tp > 1:
        earlier = set(model.parameters())
        replace_parameters(model, lambda tensor: tensor)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    made: Any = make(model if workload.optimizers else trained)  # type: ignore[arg-type]
    is_list = isinstance(made, Iterable)
    if earlier.intersection(parameters_of(made if is_list else [made])):
        reason = "it holds the parameters from before sharding"
        raise refusal("the Workload's optimizer", reason, "Build it from its argument")
    return is_list


def _field_call(workload: Workload, job: Job, field: str, *arguments: str) -> str:
    """A call of one of the workload's functions."""
    if job.model.is_custom:
        return call(f"workload.{field}", *arguments)
    return built_in.call_of(getattr(workload, field), *arguments)


def _loss_code(workload: Workload, batch: BatchCode, job: Job) -> str:
    if workload.loss or workload.step:
        return _field_call(workload, job, "loss", "output", "targets")
    return default_loss_code(workload.module, batch.example)


def _blocks_code(model: nn.Module, names: Sequence[str]) -> str | None:
    if not names:
        return None
    blocks = list(map(model.get_submodule, names))
    lists = {path: model.get_submodule(path) for path in (x.rpartition(".")[0] for x in names)}
    are_lists = all(isinstance(each, nn.ModuleList | nn.Sequential) for each in lists.values())
    if are_lists and blocks == [child for each in lists.values() for child in each.children()]:
        return "[" + ", ".join(f"*{attribute('model', path)}" for path in lists) + "]"
    classes = sorted({type(block).__name__ for block in blocks})
    if blocks == [module for module in model.modules() if type(module).__name__ in classes]:
        test = f"in {literal(classes)}" if classes[1:] else f"== {literal(classes[0])}"
        return f"[module for module in model.modules() if type(module).__name__ {test}]"
    return f"[model.get_submodule(name) for name in {literal(list(names))}]"
