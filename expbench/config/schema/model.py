"""The keys of the `model` group."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from expbench.config.limits import Count, Lines, OneOf, OptionalCount, Positive, Real, Whole

CUSTOM_BUILDER = "expbench.models.custom:build"
# Builders, by their module in expbench.models.
_TRANSFORMERS = ("hf_named", "bert", "clip", "gpt2", "resnet", "t5")
_CAUSAL = ("llama", "moe", "gpt2")


# Shape and Size are not frozen: OmegaConf could then not fill them in inside a dict.
@dataclass
class Shape:
    batch_size: Count = 8
    """The default of `train.batch_size` at this size, on this kind of device."""
    seq_len: OptionalCount = None
    """The default of `train.seq_len` at this size, on this kind of device."""


@dataclass
class Size:
    args: dict[str, Any] = field(default_factory=dict)
    """The model's arguments at this size."""
    cpu: Shape = field(default_factory=Shape)
    """The default input shape on CPU."""
    accelerator: Shape = field(default_factory=Shape)
    """The default input shape on an accelerator."""


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int | None, Whole(1, 4096)] = None
    """Freeze a transformers model, and train [LoRA adapters](models.md#lora) of this rank."""
    targets: Lines = field(default_factory=list)
    """The layers that get an adapter, as in `[q_proj,v_proj]`, or `all-linear` for every linear
    layer but a language model's head. If empty, peft's choice for the architecture."""
    alpha: Positive = 8.0
    """The adapters' output is scaled by this over the rank. The default is peft's."""
    dropout: Annotated[float, Real(zero=True, high=1)] = 0.0
    """The probability of dropout on the adapters' input."""


@dataclass(frozen=True)
class Model:
    name: str = "custom"
    """For `hf`, `timm` and `torchbench`, the model to load. For your own, its name in results."""
    builder: str = CUSTOM_BUILDER
    """The function that builds a `Workload` from the job. The model's YAML file sets it."""
    size: str = "full"
    """Which of `model.sizes` to run."""
    sizes: dict[str, Size] = field(default_factory=dict)
    """The model's sizes by name. Each holds arguments and default input shapes."""
    factory: str | None = None
    """Your own model, as `file.py:function` or `package.module:function`. It implies
    `model=custom`, unless you also give `model=` or `experiment=`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Overrides the size's arguments, as in `model.args.layers=8`, or is passed to your factory."""
    has_tp_plan: bool | None = None
    """Whether the model has a tensor-parallel plan. The model's YAML file sets it, unless that is
    not known until the model is built."""
    library: Annotated[str | None, OneOf("hf", "timm", "torchbench")] = None
    """The library in which `model.name` is looked up. The model's YAML file sets it."""
    pretrained: bool = False
    """Load the pretrained weights of an `hf` or `timm` model."""
    checkout: str | None = None
    """Your clone of pytorch/benchmark. If unset, `$TORCHBENCH`, or else the current folder."""
    flops_per_sample: Annotated[float | None, Real(high=1e24)] = None
    """The FLOPs of one sample's forward and backward, for a model whose FLOPs
    [cannot be counted](measurement.md#flops-and-mfu)."""
    has_cp_support: bool | None = None
    """Whether context parallelism can split the model's sequence. The model's YAML file sets it,
    unless that is not known until the model is built."""
    lora: Lora = field(default_factory=Lora)
    """Low-rank adapters, through peft, for `hf` and the other transformers models."""

    @property
    def is_custom(self) -> bool:
        return self.builder == CUSTOM_BUILDER

    @property
    def is_built_in(self) -> bool:
        return not self.is_custom and self.library is None

    @property
    def is_ours(self) -> bool:
        """Whether it is built in, and `builder` has not been replaced by the user's own."""
        return self.is_built_in and self.builder.startswith("expbench.")

    @property
    def is_from_transformers(self) -> bool:
        return self._builder_module in _TRANSFORMERS

    @property
    def has_chunkable_loss(self) -> bool | None:
        """Whether `train.loss_chunks` applies. None if that is not known until it is built."""
        if self.is_custom or self.library == "hf":
            return None
        return self._builder_module in _CAUSAL

    @property
    def label(self) -> str:
        if self.name == "custom" and self.factory:
            return self.factory.rpartition("/")[2]
        return f"{self.name} {self.size}" if self.sizes else self.name

    @property
    def preset(self) -> Size:
        return self.sizes.get(self.size, Size())

    @property
    def _builder_module(self) -> str | None:
        """None for a builder of the user's own."""
        package, _, name = self.builder.partition(":")[0].rpartition(".")
        return name if package == "expbench.models" else None
