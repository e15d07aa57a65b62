"""A model's blocks: the units that are sharded, compiled and checkpointed."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from expbench.models.workload import Workload, WorkloadError

_HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # never called


def block_names(workload: Workload) -> list[str]:
    """In the model's order. One that shares a parameter with the rest is left to the root."""
    model = workload.module
    names = list(_repeated(model)) if workload.blocks is None else _chosen(workload)
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        inside = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in inside.items())

    return [name for name in names if owns_its_parameters(model.get_submodule(name))]


def _repeated(parent: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost modules that stand in a list, or beside another of their own class."""
    children = {name: child for name, child in parent.named_children() if _has_parameters(child)}
    classes = Counter(type(child) for child in children.values())
    for name, child in children.items():
        is_layer = not any(child.children())
        is_repeated = classes[type(child)] > 1
        if isinstance(parent, nn.ModuleList | nn.ModuleDict):
            is_block = is_repeated or not is_layer
        else:
            is_block = is_repeated and (isinstance(parent, nn.Sequential) or not is_layer)
        # An encoder and a decoder of one class are not blocks, though each holds a list of them.
        holds_a_list = not isinstance(parent, nn.ModuleList) and any(
            isinstance(grandchild, nn.ModuleList) for grandchild in child.children()
        )
        if is_block and not holds_a_list and not isinstance(child, _HOLDERS):
            yield prefix + name
        else:
            yield from _repeated(child, f"{prefix}{name}.")


def _chosen(workload: Workload) -> list[str]:
    modules = dict(workload.module.named_modules())
    del modules[""]
    choices = workload.blocks
    chosen = set()
    for choice in [choices] if isinstance(choices, str | type) else choices or ():
        if isinstance(choice, type):
            found = [name for name, module in modules.items() if isinstance(module, choice)]
        else:
            found = [name for name, module in modules.items() if choice in (name, module)]
        if not found:
            label = choice if isinstance(choice, str | type) else f"a {type(choice).__name__}"
            raise WorkloadError(f"Workload.blocks names {label}, which is not inside the module.")
        chosen.update(found)
    return [name for name in modules if name in chosen]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
