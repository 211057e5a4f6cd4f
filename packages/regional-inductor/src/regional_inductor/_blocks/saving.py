"""`save` and `load`: a model's compiled blocks in a file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._guards.describe import NotPortableError
from .._portable import file
from .._portable.template import Template
from .._warning import warn
from . import api, find
from .api import Model
from .block import Block
from .group import Group
from .patch_forward import installed_in


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the code that the model's blocks have so far, without weights. See `load`.

    Call the model first, in each way in which it will be called. Compiles in the background are
    waited for. Code that cannot be saved gives a warning, or a `ValueError` if that is all of it.
    """
    api.wait(model)
    saved = []
    left_out: list[str] = []
    lost_settings: list[str] = []
    for group, members in api.groups_of(model).items():
        variants = list(_variants(group, left_out))
        left_out += [f"{group.name} {gap}" for gap in sorted(group.gaps)]
        paths = sorted(set(map(_any_number, members)))
        settings = _plain_settings(group.given_settings, lost_settings)
        saved.append(file.SavedGroup(group.name, paths, settings, list(group.indices), variants))
    why = "; ".join(dict.fromkeys(left_out))
    if not any(group.variants for group in saved):
        raise ValueError(f"there is no code to save: {why or 'call the model first'}")
    file.write(Path(path), saved, _devices(model))
    if why:
        warn(f"{path} lacks some of the model's code: {why}")
    if lost_settings:
        names = ", ".join(dict.fromkeys(lost_settings))
        warn(
            f"{path} cannot hold {names}; call `compile` before `load` if later compiles need that"
        )


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Give the model's blocks the code that `save` wrote, in place, and return the model.

    Loading runs code from the file, so load only what you trust. A file for another torch, Python,
    CPU or GPU raises `ValueError`. A call that the code does not fit is compiled anew, with a
    warning. A model that `compile` has prepared keeps its settings, such as `background`.
    """
    api.check_model(model)
    saved = file.read(Path(path), _devices(model))
    names = sorted({group.name for group, templates in saved if templates})
    blocks = [block for _, block in installed_in(model) if isinstance(block, Block)]
    chosen = [] if blocks else list(_at_saved_paths(model, [group for group, _ in saved]))
    present = {block.group.name for block in blocks} | {find.class_name(m) for m, _ in chosen}
    if missing := [name for name in names if name not in present]:
        places = [p for group, _ in saved if group.name == missing[0] for p in group.paths]
        raise ValueError(
            f"{path} is for another model: it has code for {missing[0]} at {', '.join(places)}, "
            f"and this {find.class_name(model)} has no such block"
        )
    if chosen:
        indices = [(g.name, [(path, name) for path, name in g.indices]) for g, _ in saved]
        api.install(model, chosen, indices=indices)
    for group, members in api.groups_of(model).items():
        known, paths = [t.guards for t in group.templates], set(map(_any_number, members))
        named = [(found, templates) for found, templates in saved if found.name == group.name]
        placed = [(found, templates) for found, templates in named if paths & set(found.paths)]
        for _, templates in placed or named:
            new = [template for template in templates if template.guards not in known]
            group.templates += new
            group.loaded += len(new)
    return model


def _variants(group: Group, left_out: list[str]) -> Iterator[dict[str, Any]]:
    for code in group.templates + group.traced():
        try:
            if not group.shared:
                raise NotPortableError("freezing has put weights into it")
            yield (code if isinstance(code, Template) else Template.of(code)).to_data()
        except NotPortableError as error:
            left_out.append(f"a graph of {group.name} cannot be saved, as {error}")


def _at_saved_paths(
    model: nn.Module, groups: list[file.SavedGroup]
) -> Iterator[tuple[nn.Module, Mapping[str, Any]]]:
    settings = {(group.name, path): group.settings for group in groups for path in group.paths}
    for path, module in model.named_modules():
        if (key := (find.class_name(module), _any_number(path))) in settings:
            yield module, settings[key]


def _any_number(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def _plain_settings(settings: Mapping[str, Any], lost: list[str]) -> dict[str, Any]:
    """For later compiles. A function among them, such as a custom pass, cannot be kept."""
    kept = {}
    for name, value in settings.items():
        try:
            json.dumps(value)
        except TypeError:
            if name != "options":
                lost.append(f"the setting {name}")
                continue
            value = _plain_settings(value, lost)
        kept[name] = value
    return kept


def _devices(model: nn.Module) -> list[torch.device]:
    return list({tensor.device for tensor in chain(model.parameters(), model.buffers())})
