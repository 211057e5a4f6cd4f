"""The file of `save` and `load`: a zip with `manifest.json`, and one body for each variant."""

from __future__ import annotations

import json
import platform
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from .._common import archives
from .._common.files import replacing
from .._common.text import error_line, plain
from .template import Template

FORMAT = 1
_KIND = "regional-inductor blocks"
_MANIFEST = "manifest.json"


@dataclass
class SavedGroup:
    """`paths` have `*` for a number. `variants` are as `Template.to_data` gives them."""

    name: str
    paths: list[str]
    settings: dict[str, Any]
    indices: list[tuple[str, str]]
    variants: list[dict[str, Any]]


def write(path: Path, groups: Sequence[SavedGroup], devices: Sequence[torch.device]) -> None:
    listed = [asdict(group) for group in groups]
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as zip_,
    ):
        for number, variant in enumerate(v for group in listed for v in group["variants"]):
            zip_.writestr(f"{number}.body", variant["body"])
            variant["body"] = f"{number}.body"
        manifest = {
            "kind": _KIND,
            "format": FORMAT,
            "versions": _versions(),
            "cpu_features": _cpu_features(),
            "devices": sorted(set(map(_device_model, devices))),
            "groups": listed,
        }
        zip_.writestr(_MANIFEST, json.dumps(manifest, indent=1))


def read(path: Path, devices: Sequence[torch.device]) -> list[tuple[SavedGroup, list[Template]]]:
    """Raises `ValueError` for a damaged file, and for one that this machine cannot run."""
    try:
        limits = {"max_json_bytes": 64_000_000, "max_json_depth": 32}
        archives.check_zip(path, max_bytes=2_000_000_000, max_members=10_000, **limits)  # type: ignore[arg-type]
    except archives.ArchiveError as error:
        raise ValueError(str(error)) from None
    with zipfile.ZipFile(path) as zip_:
        try:
            manifest = json.loads(zip_.read(_MANIFEST))
            if not (refusal := _refusal(manifest, devices)):
                groups = [SavedGroup(**group) for group in manifest["groups"]]
                return [(group, [_template(zip_, v) for v in group.variants]) for group in groups]
        except Exception as error:  # Unpickling may raise anything.
            refusal = f"is damaged, or no file of regional_inductor.save ({error_line(error)})"
    raise ValueError(f"{path} {plain(refusal)}")


def _template(zip_: zipfile.ZipFile, variant: dict[str, Any]) -> Template:
    return Template.from_data(**{**variant, "body": zip_.read(variant["body"])})


def _refusal(manifest: dict[str, Any], devices: Sequence[torch.device]) -> str:
    if manifest["kind"] != _KIND:
        return "was not written by regional_inductor.save"
    if manifest["format"] != FORMAT:
        return f"has format {manifest['format']}, which needs a newer regional-inductor"
    again = ". Compile and save the model again, in an environment like this one"
    for name, here in _versions().items():
        if manifest["versions"][name] != here:
            return f"is for {name} {manifest['versions'][name]}, and this is {here}{again}"
    if missing := sorted(set(manifest["cpu_features"]) - set(_cpu_features())):
        return f"is for a CPU with {', '.join(missing)}, which this one lacks{again}"
    # A model that is still on the CPU is judged at its first call, by the guards on its tensors.
    for model in {_device_model(device) for device in devices if device.type != "cpu"}:
        if model not in manifest["devices"]:
            return f"is for {', '.join(manifest['devices'])}, and the model is on {model}{again}"
    return ""


def _versions() -> dict[str, str]:
    return {
        "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
        "Python": str(sys.implementation.cache_tag) + getattr(sys, "abiflags", ""),
        "system": f"{sys.platform} {platform.machine()}",
    }


def _cpu_features() -> list[str]:
    """Inductor builds for the CPU that it runs on, with every instruction that it has."""
    return sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)


def _device_model(device: torch.device) -> str:
    module = getattr(torch, device.type, None)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type  # type: ignore[union-attr]
