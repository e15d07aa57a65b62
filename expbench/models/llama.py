"""A compact Llama-style decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from expbench.config.schema import Job
from expbench.models.language import next_token_batch, token_loss
from expbench.models.workload import Workload

# As in Llama 3's published config.
ROPE_BASE = 500_000.0
NORM_EPS = 1e-5
INIT_STD = 0.02

TP_PLAN = {
    "embedding": "embedding_rowwise",
    "layers.*.attention": "shared_input",
    "layers.*.attention.query": "colwise",
    "layers.*.attention.key": "colwise",
    "layers.*.attention.value": "colwise",
    "layers.*.attention.out": "rowwise",
    "layers.*.ffn": "shared_input",
    "layers.*.ffn.gate": "colwise",
    "layers.*.ffn.up": "colwise",
    "layers.*.ffn.down": "rowwise",
    "head": "head",
}


def build(job: Job) -> Workload:
    with torch.device("meta"):
        model = Llama(**job.model.args)
    prepare_attention(model, job)
    # A pipeline never cuts a block, and has the embedding, the norm and the head besides.
    blocks = [Attention, SwiGLU] if job.stages > job.model.args["layers"] + 3 else None
    return Workload(
        model,
        partial(next_token_batch, vocab_size=job.model.args["vocab_size"], length=job.seq_len),
        token_loss,
        init_weights,
        blocks=blocks,
        tp_plan=tp_plan(job),
        tokens_per_sample=job.seq_len,
    )


def tp_plan(job: Job) -> dict[str, str]:
    plan, kv_heads = dict(TP_PLAN), job.model.args["kv_heads"]
    if job.dims.tp > kv_heads:
        for name in ("key", "value"):
            plan[f"layers.*.attention.{name}"] = f"colwise_{kv_heads}_heads"
    return plan


def prepare_attention(model: nn.Module, job: Job) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.repeats_heads = job.dims.cp == 1  # or cp would send every copy


class Llama(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        kv_heads: int,
        ffn_width: int,
        tied_head: bool,
        make_block: Callable[[], nn.Module] | None = None,
    ) -> None:
        super().__init__()

        def dense_block() -> nn.Module:
            return Block(width, Attention(width, heads, kv_heads), SwiGLU(width, ffn_width))

        make_block = make_block or dense_block
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(make_block() for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tied_head:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, position_ids: Tensor | None = None) -> Tensor:
        return self.head(self.hidden_states(tokens, position_ids))

    def hidden_states(self, tokens: Tensor, position_ids: Tensor | None) -> Any:
        cos, sin = rotary_angles(tokens.shape[1], self.head_width, tokens.device, position_ids)
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, cos, sin)
        return self.norm(hidden)


class Block(nn.Module):
    def __init__(self, width: int, attention: nn.Module, ffn: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.attention = attention
        self.ffn_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.ffn = ffn

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), cos, sin)
        return hidden + self.ffn(self.ffn_norm(hidden))


class Attention(nn.Module):
    repeats_heads = True  # because enable_gqa makes some kernels fall back to the slow math backend

    def __init__(
        self, width: int, heads: int, kv_heads: int, head_width: int = 0, qk_norm: bool = False
    ) -> None:
        super().__init__()
        self.head_width = head_width or width // heads
        self.query = nn.Linear(width, heads * self.head_width, bias=False)
        self.key = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.value = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.out = nn.Linear(heads * self.head_width, width, bias=False)
        self.query_norm, self.key_norm = (
            nn.RMSNorm(self.head_width, eps=NORM_EPS) if qk_norm else None for _ in range(2)
        )

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # The number of heads is inferred, because tensor parallelism gives each rank a subset.
        query, key, value = (
            projection(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        if self.repeats_heads:
            group = query.shape[1] // key.shape[1]
            key, value = (tensor.repeat_interleave(group, dim=1) for tensor in (key, value))
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=not self.repeats_heads
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, ffn_width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, ffn_width, bias=False)
        self.up = nn.Linear(width, ffn_width, bias=False)
        self.down = nn.Linear(ffn_width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))


def rotary_angles(
    length: int, head_width: int, device: torch.device, position_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Recomputes the angles in fp32, because a buffer would be cast along with a bf16 model."""
    frequencies = ROPE_BASE ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    positions = (
        torch.arange(length, device=device) if position_ids is None else position_ids[:, None]
    )
    angles = positions[..., None] * frequencies
    return angles.cos(), angles.sin()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).type_as(heads)


def init_weights(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 1:
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=INIT_STD)
