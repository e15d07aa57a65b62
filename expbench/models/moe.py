"""Our Llama, with a mixture of experts in place of each feed-forward network."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from expbench.config.schema import Job
from expbench.models import llama
from expbench.models.experts import Experts, TokenMean
from expbench.models.language import next_token_batch, token_loss
from expbench.models.llama import Attention, Block, Llama, SwiGLU, rotary_angles
from expbench.models.workload import Workload


def build(job: Job) -> Workload:
    args = dict(job.model.args)
    coefficient = args.pop("balancing_loss")
    with torch.device("meta"):
        model = MoeLlama(**args)
    llama.prepare_attention(model, job)

    plan = {name: style for name, style in llama.tp_plan(job).items() if ".ffn" not in name}
    plan["layers.*.ffn.experts"] = "experts"
    if args["shared_experts"]:
        dense = {name: style for name, style in llama.TP_PLAN.items() if ".ffn" in name}
        plan |= {name.replace(".ffn", ".ffn.shared"): style for name, style in dense.items()}
    if args["qk_norm"]:
        plan["layers.*.attention.*_norm"] = "replicated_with_grad_allreduce"
    batch = partial(next_token_batch, vocab_size=args["vocab_size"], length=job.seq_len)
    loss = partial(loss_with_balancing, coefficient=coefficient)
    return Workload(
        model, batch, loss, llama.init_weights, tp_plan=plan, tokens_per_sample=job.seq_len
    )


def loss_with_balancing(
    output: tuple[Tensor, Tensor], targets: Tensor, coefficient: float
) -> Tensor:
    logits, imbalance = output
    return _whole(token_loss(logits, targets)) + coefficient * imbalance


# A pipeline is traced before tp is applied, so its trace has to keep this call, and not one branch.
@torch.overrides.wrap_torch_function(lambda loss: (loss,))
def _whole(loss: Tensor) -> Tensor:
    """Under loss parallelism, the loss is a DTensor."""
    return loss.full_tensor() if isinstance(loss, DTensor) else loss


class MoeLlama(Llama):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        qk_norm: bool,
        ffn_width: int,
        experts: int,
        top_k: int,
        shared_experts: int,
        routing: str,
        **shape: Any,
    ) -> None:
        attention = partial(Attention, width, heads, kv_heads, head_width, qk_norm)
        mixture = partial(Mixture, width, ffn_width, experts, top_k, shared_experts, routing)
        super().__init__(
            **shape,
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            ffn_width=ffn_width,
            make_block=lambda: MoeBlock(width, attention(), mixture()),
        )
        self.head_width = head_width

    def forward(self, tokens: Tensor, position_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the logits, and the layers' mean balancing loss."""
        hidden, imbalance = self.hidden_states(tokens, position_ids)
        return self.head(hidden), imbalance

    def hidden_states(self, tokens: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        cos, sin = rotary_angles(tokens.shape[1], self.head_width, tokens.device, position_ids)
        hidden, total = self.embedding(tokens), cos.new_zeros(())
        for layer in self.layers:
            hidden, imbalance = layer(hidden, cos, sin)
            total = total + imbalance
        return self.norm(hidden), total / len(self.layers)


class MoeBlock(Block):
    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        hidden = hidden + self.attention(self.attention_norm(hidden), cos, sin)
        mixed, imbalance = self.ffn(self.ffn_norm(hidden))
        return hidden + mixed, imbalance


class Mixture(nn.Module):
    def __init__(
        self, width: int, ffn_width: int, experts: int, top_k: int, shared: int, routing: str
    ) -> None:
        super().__init__()
        self.top_k, self.routing = top_k, routing
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = Experts(experts, width, ffn_width)
        self.shared = SwiGLU(width, shared * ffn_width) if shared else None
        self.token_mean = TokenMean()

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.router(hidden).float().softmax(-1)
        chosen = self._choose(scores)
        weights = scores.gather(-1, chosen)
        if self.top_k > 1:  # a single weight would become 1, and the router would not learn
            weights = weights / weights.sum(-1, keepdim=True)
        mixed = self.experts(*(x.flatten(0, 1) for x in (hidden, chosen, weights))).view_as(hidden)
        if self.shared:
            mixed = mixed + self.shared(hidden)
        return mixed, self._balancing_loss(scores, chosen)

    def _choose(self, scores: Tensor) -> Tensor:
        if self.routing == "learned":
            return scores.topk(self.top_k).indices
        samples, length, experts = scores.shape
        in_turn = torch.arange(length * self.top_k, device=scores.device).view(length, -1) % experts
        if self.routing == "skewed":  # expert 0 becomes every token's choice
            first = in_turn[:, :1] * (in_turn == 0).any(-1, keepdim=True)
            in_turn = torch.cat((first, in_turn[:, 1:]), -1)
        return in_turn.expand(samples, -1, -1)

    def _balancing_loss(self, scores: Tensor, chosen: Tensor) -> Tensor:
        """Equation 4 of Switch Transformers (arxiv.org/abs/2101.03961). It is 1 at an even load."""
        load = torch.zeros_like(scores).scatter(-1, chosen, 1 / self.top_k)
        mean_load, mean_score = self.token_mean(torch.stack((load, scores), -2))
        return scores.shape[-1] * (mean_load * mean_score).sum()
