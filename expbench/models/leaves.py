"""The modules between which a model can be cut: its blocks, and the layers outside of them."""

from collections.abc import Iterator, Sequence

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def leaf_modules(
    parent: nn.Module, blocks: Sequence[str], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The blocks, and the layers outside of them. A pipeline is never cut inside one."""
    for short_name, module in parent.named_children():
        name = prefix + short_name
        holds_blocks = any(other.startswith(f"{name}.") for other in blocks)
        is_torch_nn = type(module).__module__.startswith("torch.nn.")
        is_layer = is_torch_nn or not any(True for _ in module.children())
        if name in blocks or (
            is_layer and not holds_blocks and not isinstance(module, _CONTAINERS)
        ):
            yield name, module
        else:
            yield from leaf_modules(module, blocks, f"{name}.")
