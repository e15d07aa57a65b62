"""A language model's head and loss in slices of the sequence, so that all logits never exist.

The loss is then computed inside the model's forward, where FSDP has gathered the head and DDP sees
it used. So the model takes the labels, as transformers' models do.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from expbench.compat.modules import copy_with_child
from expbench.config.errors import Conflict
from expbench.config.schema import Job
from expbench.models.language import IGNORE_INDEX, next_token_batch
from expbench.models.llama import Llama
from expbench.models.workload import Workload, WorkloadError


def with_chunked_loss(workload: Workload, job: Job) -> Workload:
    model, chunks = workload.module, job.train.loss_chunks
    if problem := _problem(workload, job):
        raise Conflict(f"train.loss_chunks={chunks} {problem}. Use train.loss_chunks=1.")
    chunker_of(model, job)(model, chunks)
    if job.model.is_custom:  # its inputs have the labels already
        return workload
    assert isinstance(workload.batch, partial)
    loss: Callable[..., Tensor] = own_loss
    if isinstance(workload.loss, partial):  # our mixture of experts
        loss = partial(own_loss_with_balancing, **workload.loss.keywords)
    return replace(workload, batch=partial(labelled_batch, **workload.batch.keywords), loss=loss)


def chunker_of(model: nn.Module, job: Job) -> Callable[[Any, int], None]:
    return chunk_llama_loss if _is_our_llama(model, job) else chunk_transformers_loss


def chunked_loss(
    head: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor, chunks: int
) -> Tensor:
    """The summed cross entropy. Backward computes each slice's logits again, one at a time."""

    def slice_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = head(hidden).flatten(0, 1).float()
        loss = F.cross_entropy(logits, labels.flatten(), reduction="sum")
        return loss.full_tensor() if isinstance(loss, DTensor) else loss  # under loss parallelism

    size, longer = divmod(hidden.shape[1], chunks)
    sizes = [size + 1] * longer + [size] * (chunks - longer if size else 0)
    slices = zip(hidden.split(sizes, dim=1), labels.split(sizes, dim=1), strict=True)
    return torch.stack([checkpoint(slice_loss, *x, use_reentrant=False) for x in slices]).sum()


def labelled_batch(
    size: int, generator: torch.Generator, vocab_size: int, length: int
) -> tuple[dict[str, Tensor], Tensor]:
    tokens, following = next_token_batch(size, generator, vocab_size, length)
    return {"input_ids": tokens, "shift_labels": following}, following


def own_loss(output: Any, _: Tensor) -> Tensor:
    return output["loss"]


def own_loss_with_balancing(output: Any, _: Tensor, coefficient: float) -> Tensor:
    return output["loss"] + coefficient * output["imbalance"]


def chunk_llama_loss(model: Any, chunks: int) -> None:
    model.forward = partial(_llama_forward, model, chunks)


def _llama_forward(
    model: Any,
    chunks: int,
    input_ids: Tensor,
    shift_labels: Tensor,
    position_ids: Tensor | None = None,
) -> dict[str, Tensor]:
    output, hidden = {}, model.hidden_states(input_ids, position_ids)
    if isinstance(hidden, tuple):  # from a mixture of experts
        hidden, output["imbalance"] = hidden
    total = chunked_loss(model.head, hidden, shift_labels, chunks)
    return output | {"loss": total / shift_labels.numel()}


def chunk_transformers_loss(model: Any, chunks: int) -> None:
    """Makes a causal language model of transformers return its loss, and no logits."""
    model = _without_peft(model)
    forward = partial(_transformers_forward, model, _decoder_name(model), _tail(model), chunks)
    model.forward = update_wrapper(forward, model.forward, updated=())  # keeps its signature


def _transformers_forward(
    model: Any,
    decoder_name: str,
    tail: nn.Module,
    chunks: int,
    *args: Any,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    **inputs: Any,
) -> dict[str, Tensor]:
    if inputs.get("output_router_logits"):
        raise WorkloadError("train.loss_chunks would leave out the loss of output_router_logits.")
    if shift_labels is None:
        if labels is None:
            raise WorkloadError("train.loss_chunks needs `labels` among the model's named inputs.")
        shift_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    if num_items_in_batch is None:
        num_items_in_batch = (shift_labels != IGNORE_INDEX).sum()

    def head(hidden: Tensor) -> Tensor:
        return tail.forward(inputs_embeds=hidden).logits

    hidden = getattr(model, decoder_name)(*args, **inputs)[0]
    return {"loss": chunked_loss(head, hidden, shift_labels, chunks) / num_items_in_batch}


def _tail(model: Any) -> Any:
    """The model without its decoder. It keeps all that follows, such as a cap on the logits."""
    tail = copy_with_child(model, _decoder_name(model), _SkippedDecoder())
    vars(tail).pop("forward", None)  # a replaced one is bound to the whole model
    return tail


class _SkippedDecoder(nn.Module):
    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> "_DecoderOutput":
        return _DecoderOutput((inputs_embeds,))

    decoder = forward  # some models, such as OPT, call their decoder's child


class _DecoderOutput(tuple[Tensor]):
    """It has the last hidden state, and None for whatever else a model reads from it."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _decoder_name(model: nn.Module) -> str:
    """The name of the child that holds the input embedding."""
    embedding = model.get_input_embeddings()  # type: ignore[operator]
    return next(name for name, child in model.named_children() if embedding in child.modules())


def _without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_our_llama(model: nn.Module, job: Job) -> bool:
    return isinstance(model, Llama) and job.model.is_ours


def _problem(workload: Workload, job: Job) -> str | None:
    if _is_our_llama(workload.module, job):
        return None
    model = _without_peft(workload.module)
    only = "is for llama, moe and transformers' causal language models"
    if not hasattr(model, "get_output_embeddings"):
        return f"{only}, and {job.model.label} is none of them"

    from expbench.models.hf_tasks import causal_lm_batch

    kind = type(model).__name__
    if job.model.is_custom and (workload.loss or workload.step):
        return "replaces the loss that the model computes from `labels`, but yours has its own"
    if not job.model.is_custom and getattr(workload.batch, "func", None) is not causal_lm_batch:
        return f"{only}, and {kind} is not trained as one"
    try:
        return _tail_problem(model, with_its_loss=job.model.is_custom)
    except Exception as error:  # the model's forward may do anything
        return f"cannot run the head of {kind} by itself ({type(error).__name__}: {error})"


def _tail_problem(model: Any, with_its_loss: bool) -> str | None:
    """Runs the model without its decoder, on two positions."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    kind, tail, weight = type(model).__name__, _tail(model), model.get_output_embeddings().weight
    hidden = weight.new_zeros(1, 2, weight.shape[1])
    with torch.no_grad():
        if tail.forward(inputs_embeds=hidden).logits.shape[:-1] != (1, 2):
            return f"needs one row of logits for each position, which {kind} does not give"
        if not with_its_loss:
            return None
        other_loss = f"computes only the next token's cross entropy, and {kind} has another loss"
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            return f"{other_loss}: that of its routers"
        plain_loss = weight.new_zeros(())
        tail.loss_function = lambda *args, **kwargs: plain_loss
        labels = weight.new_zeros(1, 2, dtype=torch.long)
        found = tail.forward(inputs_embeds=hidden, labels=labels).loss
    return None if found is plain_loss and model.loss_function is ForCausalLMLoss else other_loss
