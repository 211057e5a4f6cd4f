"""Finds the blocks of a model, and says which are alike.

Nothing here has to be right for results to be right: it decides what is worth compiling and who
may try whose code. Dynamo's guards decide who runs it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

import torch
from torch import nn

from .._common.text import did_you_mean

Selector = str | type[nn.Module]

_INDEX_NAME = re.compile(r"(layer|block)_?(idx|index|id|no|num|number)$|^_?(idx|index|depth)$")
_PLAIN = (bool, int, float, str, type(None))
# A module of fewer submodules, such as convolution, norm and activation, is only part of a block.
_BLOCK_SIZE = 6
_STACK_SHARE = 0.6
# A stack's first block may differ, as in T5. A UNet has so many that they triple the wait.
_MOST_SINGLES = 3


def structure(module: nn.Module) -> Hashable:
    """The classes of a module's tree, and the shapes of its parameters."""
    return tuple((path, class_name(part), *_shapes(part)) for path, part in module.named_modules())


def _shapes(module: nn.Module) -> Iterator[Hashable]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield name, None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def class_name(module: nn.Module) -> str:
    """By name, since FSDP and parametrizations make a class for each module that they change."""
    return type(module).__name__


def constants(module: nn.Module) -> dict[tuple[str, str], Hashable]:
    """The plain attributes of a module's tree, by submodule path and name."""
    return {
        (path, name): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if type(value) in _PLAIN
    }


def index_attributes(blocks: Sequence[nn.Module]) -> list[tuple[str, str]]:
    """The integer attributes that only number these blocks, as submodule path and name."""
    tables = [constants(block) for block in blocks]
    found = []
    for key, first in tables[0].items():
        values = [table.get(key) for table in tables]
        if type(first) is not int or {type(v) for v in values} != {int} or len(set(values)) == 1:
            continue
        counts_up = len(values) > 2 and values == list(range(first, first + len(values)))
        if counts_up or _INDEX_NAME.search(key[1]):
            found.append(key)
    return found


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated blocks, by path.

    A model may name their classes in `_repeated_blocks`, as diffusers' do. Otherwise a block
    has a twin of the same structure, or stands in a container beside others of its class.
    A module that is mostly a stack of blocks, such as a stage or an encoder, gives way to them.
    """
    shapes = {m: structure(m) for m in model.modules() if _can_be_block(m)}
    twins = Counter(shapes.values())
    found: dict[nn.Module, str] = {}

    def is_stack(module: nn.Module) -> bool:
        for path, part in module.named_modules():
            # Experts stand side by side, and the code that routes to them belongs in the block.
            series = [] if "expert" in path.lower() else _series(part, shapes)
            size = sum(map(_size, series))
            if size <= _size(module) * _STACK_SHARE or twins[shapes[module]] > len(series):
                continue
            alike = max(Counter(shapes[member] for member in series).values())
            if alike > 2 or size >= _BLOCK_SIZE * len(series):
                return True
        return False

    def visit(prefix: str, parent: nn.Module) -> None:
        if hinted := _with_twins(_hinted(parent)):
            for path, block in hinted.items():
                found.setdefault(block, prefix + path)
            return
        series = _series(parent, shapes)
        for name, child in parent.named_children():
            has_twin = child in shapes and _size(child) > 1 and twins[shapes[child]] > 1
            if (has_twin or child in series) and not is_stack(child):
                found.setdefault(child, prefix + name)
            else:
                visit(f"{prefix}{name}.", child)

    visit("", model)
    # A module's only twins may lie inside other blocks.
    classes = Counter(map(class_name, found))
    blocks = {path: block for block, path in found.items() if classes[class_name(block)] > 1}
    repeated = _with_twins(blocks)
    return repeated if repeated and len(blocks) - len(repeated) > _MOST_SINGLES else blocks


def _with_twins(blocks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    shapes = {path: structure(block) for path, block in blocks.items()}
    twins = Counter(shapes.values())
    return {path: block for path, block in blocks.items() if twins[shapes[path]] > 1}


def _hinted(model: nn.Module) -> dict[str, nn.Module]:
    names = getattr(model, "_repeated_blocks", None)
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules() if isinstance(names, list | tuple) else ():
        # FSDP makes a subclass, and adapters may stand inside a block.
        is_named = any(base.__name__ in names for base in type(module).__mro__)  # type: ignore[operator]
        if path and is_named and not any(contains(outer, path) for outer in found):
            found[path] = module
    return found


def named_blocks(model: nn.Module, selector: Selector) -> dict[str, nn.Module]:
    """The outermost modules that are of a class, have a class name, or match a path pattern."""
    if not isinstance(selector, str) and not (
        isinstance(selector, type) and issubclass(selector, nn.Module)
    ):
        raise TypeError(
            f"a block is named by a module class, a class name or a path, not by {selector!r:.80}"
        )
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if not _matches(selector, path, module) or any(contains(p, path) for p in found):
            continue
        if _has_forward(module):
            found[path] = module
        else:
            found |= callable_parts(path, module, ())
    if not found:
        names = {text for path, m in model.named_modules() for text in (path, class_name(m))}
        wanted = selector if isinstance(selector, str) else selector.__name__
        hint = did_you_mean(wanted, sorted(names))
        raise ValueError(f"no module of this {class_name(model)} matches {wanted!r}{hint}")
    return found


def other_modules(model: nn.Module, blocks: Collection[nn.Module]) -> dict[str, nn.Module]:
    """The largest modules that hold no block, where compiling has something to fuse."""
    parts = callable_parts("", model, set(blocks))
    return {path: module for path, module in parts.items() if not _is_single_layer(module)}


def contains(outer: str, inner: str) -> bool:
    """Whether the module at the path `inner` lies inside the one at `outer`."""
    return inner != outer and (not outer or inner.startswith(outer + "."))


def _matches(selector: Selector, path: str, module: nn.Module) -> bool:
    if not isinstance(selector, str):
        return isinstance(module, selector)
    if any(base.__name__ == selector for base in type(module).__mro__):
        return True
    names, patterns = path.split("."), selector.split(".")
    return bool(path) and len(names) == len(patterns) and all(map(fnmatchcase, names, patterns))


def callable_parts(
    path: str, module: nn.Module, blocks: Collection[nn.Module]
) -> dict[str, nn.Module]:
    if module in blocks:
        return {}
    if _has_forward(module) and not any(part in blocks for part in module.modules()):
        return {path: module}
    parts: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        parts |= callable_parts(f"{path}.{name}" if path else name, child, blocks)
    return parts


def _series(module: nn.Module, candidates: Collection[nn.Module]) -> list[nn.Module]:
    """The children of a container that share their class with another."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return []
    children = [child for child in module.children() if child in candidates]
    classes = Counter(map(class_name, children))
    return [child for child in children if classes[class_name(child)] > 1]


def _has_forward(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _is_single_layer(module: nn.Module) -> bool:
    return _size(module) == 1 and type(module).__module__.startswith("torch.nn.")


def _can_be_block(module: nn.Module) -> bool:
    has_state = next(chain(module.parameters(), module.buffers()), None) is not None
    return has_state and _has_forward(module) and not _is_single_layer(module)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
