"""`compile`, `restore`, `report` and `wait`: automatic regions for a whole model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

from torch import nn

from .._portable.background import compiler
from .._torch import context, frames
from .._warning import warn
from . import find
from .block import Block
from .find import Selector
from .group import Group
from .patch_forward import StepStart, installed_in
from .pending import Pending
from .report import Report, build_report

Model = TypeVar("Model", bound=nn.Module)
Settings = Mapping[str, Any]
Blocks = Selector | Iterable[Selector] | Mapping[Selector, Settings]


def compile(
    model: Model,
    *,
    blocks: Blocks | None = None,
    rest: bool = False,
    background: bool = False,
    **settings: Any,
) -> Model:
    """Make the model's repeated blocks share compiled code, in place, and return the model.

    Compiling happens at the first calls. Calling this again replaces the earlier settings.

    Args:
        model: Any module.
        blocks: The blocks, if they should not be found by structure: module classes, class names
            or paths such as `"model.layers.*"`. A dict gives each its own settings, over the
            common ones; where two keys name one module, the later wins.
        rest: Whether to compile the modules outside the blocks too.
        background: Whether another process compiles, while the blocks run eager.
        **settings: Those of `torch.compile`: `backend`, `mode`, `options`, `dynamic`, `fullgraph`.
    """
    check_model(model)
    chosen: dict[str, tuple[nn.Module, Settings]]
    if blocks is None:
        chosen = {path: (m, settings) for path, m in find.repeated_blocks(model).items()}
    else:
        chosen = _named(model, blocks, settings)
    if not chosen:
        warn(
            f"{find.class_name(model)} has no repeated blocks, so it is compiled as one region. "
            "If it has some, name them with blocks=."
        )
        chosen = {p: (m, settings) for p, m in find.callable_parts("", model, ()).items()}
    elif rest:
        others = find.other_modules(model, [module for module, _ in chosen.values()])
        chosen |= {path: (module, settings) for path, module in others.items()}
    install(model, chosen.values(), background=background)
    return model


def install(
    model: nn.Module,
    chosen: Iterable[tuple[nn.Module, Settings]],
    *,
    background: bool = False,
    indices: Iterable[tuple[str, Sequence[tuple[str, str]]]] = (),
) -> None:
    """`indices` are known index attributes, each with the name of the class that has them."""
    alike = _sort_into_groups(chosen)
    # A single block does not show its indices, so it takes those of others of its class.
    seen = [(find.class_name(modules[0]), find.index_attributes(modules)) for modules, _ in alike]
    found = [*indices, *seen]
    for _, own in alike:
        if own:  # The check imports Inductor, for which loaded code need not wait.
            frames.check_settings(own)
        if background and not _is_portable(own):
            raise ValueError("background=True needs Inductor as the backend, without freezing")

    # Nothing below can fail, so a mistake above leaves the model as it was.
    restore(model)
    for modules, own in alike:
        known = (key for name, keys in found if name == find.class_name(modules[0]) for key in keys)
        _install(modules, own, list(dict.fromkeys(known)), background=background)
    if any(context.inductor_flag(own, "triton.cudagraphs") for _, own in alike):
        StepStart(model).install()
    if background:
        compiler().start()


def _is_portable(settings: Settings) -> bool:
    is_inductor = settings.get("backend") in (None, "inductor")
    return is_inductor and not context.inductor_flag(settings, "freezing")


def restore(model: Model) -> Model:
    """Undo `compile`, and return the model. A model that is not compiled is left as it is."""
    check_model(model)
    forwards = [forward for _, forward in installed_in(model)]
    for forward in sorted(forwards, key=lambda forward: not isinstance(forward, StepStart)):
        forward.remove()
    return model


def report(model: nn.Module) -> Report:
    """Each group of blocks: its members, its compiles, and which calls ran compiled."""
    return build_report(groups_of(model))


def wait(model: nn.Module, timeout: float | None = None) -> bool:
    """Wait for the model's compiles in the background. False if some are left after `timeout` s."""
    queues = {block.pending for _, block in blocks_of(model) if block.pending}
    _, left = futures.wait([future for queue in queues for future, _ in queue.jobs], timeout)
    for queue in queues:
        queue.collect()
    return not left


def blocks_of(model: nn.Module) -> list[tuple[str, Block]]:
    check_model(model)
    blocks = [(path, block) for path, block in installed_in(model) if isinstance(block, Block)]
    if not blocks:
        raise ValueError(
            f"this {find.class_name(model)} has no regions: call regional_inductor.compile on it"
        )
    return blocks


def groups_of(model: nn.Module) -> dict[Group, dict[str, Block]]:
    groups: dict[Group, dict[str, Block]] = {}
    for path, block in blocks_of(model):
        groups.setdefault(block.group, {})[path] = block
    return groups


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, not {type(model).__name__}. For a function, mark its "
            "parts with regional_inductor.region"
        )


def _named(
    model: nn.Module, blocks: Blocks, common: Settings
) -> dict[str, tuple[nn.Module, Settings]]:
    if isinstance(blocks, Mapping):
        selections = list(blocks.items())
    elif isinstance(blocks, Iterable) and not isinstance(blocks, str | nn.Module):
        selections = [(selector, {}) for selector in blocks]
    else:
        selections = [(blocks, {})]
    if not selections:
        raise ValueError("blocks is empty; leave it out to have the blocks found by structure")
    chosen: dict[str, tuple[nn.Module, Settings]] = {}
    for selector, own in selections:
        if not isinstance(own, Mapping):
            raise TypeError(f"the settings for {selector!r} must be a dict, not {own!r}")
        # torch.compile takes a mode or options, so a block's choice of one replaces both.
        replaced = {"mode", "options"} if own.keys() & {"mode", "options", "backend"} else set()
        settings = {**{k: v for k, v in common.items() if k not in replaced}, **own}
        chosen |= {path: (m, settings) for path, m in find.named_blocks(model, selector).items()}
    for outer in chosen:
        for inner in chosen:
            if find.contains(outer, inner):
                raise ValueError(f"the block {inner!r} lies inside the block {outer!r}; name one")
    return chosen


def _sort_into_groups(
    chosen: Iterable[tuple[nn.Module, Settings]],
) -> list[tuple[list[nn.Module], Settings]]:
    keys: list[tuple[object, Settings]] = []
    members: list[list[nn.Module]] = []
    for module, settings in dict(chosen).items():
        key = find.structure(module), settings
        if key not in keys:
            keys.append(key)
            members.append([])
        members[keys.index(key)].append(module)
    return [(modules, settings) for modules, (_, settings) in zip(members, keys, strict=True)]


def _install(
    modules: list[nn.Module],
    settings: Settings,
    known_indices: Sequence[tuple[str, str]],
    *,
    background: bool,
) -> None:
    name = find.class_name(modules[0])
    if context.inductor_flag(settings, "freezing"):
        warn(f"freezing puts weights into the code, so each {name} is compiled on its own")
        for module in modules:
            Block(module, Group(name, settings, (), shared=False), ()).install()
        return
    present = find.constants(modules[0])
    indices = [key for key in known_indices if type(present.get(key)) is int]
    indices.sort(key=lambda key: key[1] != "layer_idx")  # The first one is used for the cache.
    group = Group(name, settings, indices, shared=True)
    pending = Pending(group) if background else None
    for module in modules:
        # Dynamo makes a symbol of a float once it has seen it differ within a subgroup.
        constants = frozenset(
            (key, value)
            for key, value in find.constants(module).items()
            if key not in indices and type(value) is not float
        )
        Block(module, group, constants, pending).install()


def tuning_candidates(_workload: object) -> dict[str, str]:
    """What `inductor-trace tune` should try. It finds this through an entry point."""
    return {"regional": "import regional_inductor\nregional_inductor.compile(model)"}
