"""A model's blocks: the units that are sharded, compiled and checkpointed."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from expbench.models.workload import Workload, WorkloadError

# Containers without a forward.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def block_names(workload: Workload) -> list[str]:
    """The names of the blocks, in the model's order.

    A block that shares a parameter with the rest of the model is omitted, and so belongs to the
    root.
    """
    model = workload.module
    names = list(_repeated_blocks(model)) if workload.blocks is None else _user_blocks(workload)
    return _owning_their_parameters(model, names)


def part_names(model: nn.Module) -> list[str]:
    """The outermost modules that a step can call by themselves, such as a GAN's two networks."""

    def callable_children(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if type(child).forward is nn.Module.forward:
                yield from callable_children(child, f"{prefix}{name}.")
            elif _has_parameters(child):
                yield prefix + name

    return _owning_their_parameters(model, list(callable_children(model, "")))


def matches(name: str, pattern: str) -> bool:
    """Whether a module's name fits a plan's pattern, in which `*` stands for one part."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _owning_their_parameters(model: nn.Module, names: list[str]) -> list[str]:
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        inside = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in inside.items())

    return [name for name in names if owns_its_parameters(model.get_submodule(name))]


def _repeated_blocks(parent: nn.Module, prefix: str = "") -> Iterator[str]:
    """Finds the outermost modules that are in a list, or have a sibling of the same class."""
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
        if is_block and not holds_a_list and not isinstance(child, _CONTAINERS):
            yield prefix + name
        else:
            yield from _repeated_blocks(child, f"{prefix}{name}.")


def _user_blocks(workload: Workload) -> list[str]:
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
