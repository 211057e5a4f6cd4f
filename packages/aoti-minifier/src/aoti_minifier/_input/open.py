"""Opens whatever a user names as the case: a program, a launcher or one of our folders."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .._case import pt2_file
from .._case.case import ARCHIVE, Case, Setup
from .._case.formats import CASE_FILE, Saved, read_saved
from .._case.limits import check_archive
from .._case.script import DATA
from .._errors import InputError
from .imports import with_imports
from .launcher import read_launcher
from .settings import inductor_variables, with_settings, with_target


@dataclasses.dataclass(frozen=True)
class Source:
    case: Case
    files: dict[str, Path]
    path: Path | None  # None for a program in memory
    check_str: str | None = None
    saved: Saved | None = None

    @property
    def devices(self) -> set[str]:
        if self.case.graph is None:
            return pt2_file.devices(self.files[ARCHIVE])
        values = self.case.graph.values.values()
        return {getattr(value, "device", "cpu").partition(":")[0] for value in values}

    def fingerprint(self) -> str:
        program = "" if self.case.graph else pt2_file.fingerprint(self.files[ARCHIVE])
        # `imports` and `paths` name the same files, and older folders have no `import_files`.
        facts = (program, self.case.with_setup(import_files={}), self.check_str)
        return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()


@contextmanager
def open_source(
    program: object,
    *,
    settings: Mapping[str, object] | None = None,
    imports: Iterable[str] = (),
    target: str | None = None,
    check_str: str | None = None,
    strict: bool | None = None,
    backward: bool = False,
) -> Iterator[Source]:
    """What is given here is added to what a launcher or a folder holds, and overrides it."""
    imports = [imports] if isinstance(imports, str) else imports

    def completed(source: Source) -> Source:
        setup = with_imports(source.case.setup, imports)
        setup = with_settings(setup, settings or {})
        variables = setup.environment | inductor_variables()
        setup = replace(setup, environment=variables, backward=backward or setup.backward)
        setup = with_target(setup, target) if target else setup
        if setup.backward and setup.target == "aoti":
            raise InputError("AOTInductor compiles no backward; name a backend with --target")
        setup = setup if strict is None else replace(setup, strict=strict)
        case = replace(source.case, setup=setup)
        return dataclasses.replace(source, case=case, check_str=check_str or source.check_str)

    if isinstance(program, str | os.PathLike):
        try:
            source = _open(Path(program))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        yield completed(source)
        return

    from .._torch import loading
    from .._torch import settings as torch_settings

    with tempfile.TemporaryDirectory(prefix="aoti-minifier-") as folder:
        path = Path(folder, ARCHIVE)
        setup = Setup(statements=torch_settings.global_statements())
        setup = with_imports(setup, loading.save(program, path))
        setup = with_settings(setup, torch_settings.in_force())
        yield completed(Source(Case(setup), {ARCHIVE: path}, None))


def _open(path: Path) -> Source:
    if path.name in ("repro.py", CASE_FILE) and path.with_name(CASE_FILE).is_file():
        path = path.parent
    if path.is_dir():
        return _open_folder(path)
    if path.suffix == ".py":
        launcher = read_launcher(path)
        pt2_file.check(launcher.program)
        return Source(Case(launcher.setup), {ARCHIVE: launcher.program}, path, launcher.check_str)
    pt2_file.check(path)
    return Source(Case(Setup()), {ARCHIVE: path}, path)


def _open_folder(folder: Path) -> Source:
    if not (folder / CASE_FILE).exists():
        inside = [file.parent for file in sorted(folder.glob(f"*/{CASE_FILE}"))]
        inside += folder.glob("minifier_launcher.py")
        if len(inside) == 1:
            return _open(inside[0])
        names = ", ".join(path.name for path in inside)
        raise InputError(f"{folder} holds " + (f"several cases: {names}" if inside else "no case"))
    saved = read_saved(folder)
    return Source(saved.case, data_files(folder, saved.case), folder, saved=saved)


def data_files(folder: Path, case: Case) -> dict[str, Path]:
    """The files of a saved case. Raises `InputError` if one is missing, damaged or too large."""
    files = {name: folder / DATA / name for name in case.files()}
    for name, file in files.items():
        if Path(name).name != name or not file.is_file():
            raise InputError(f"{folder} is damaged: {DATA}/{name} is missing")
        if name == ARCHIVE:
            pt2_file.check(file)
        else:
            check_archive(file)
    return files
