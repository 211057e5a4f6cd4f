"""Checks exported programs against their modules, and AOTInductor's packages against those."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import io
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export._tree_utils import reorder_kwargs
from torch.utils import _pytree as pytree

from .._case.case import Case
from .._case.failure import Kind
from .._case.formats import Saved
from .._case.records import difference
from .._case.watching import ACCURACY, Fault, Place, Spot
from .._input.open import open_source
from .._output.folder import write_case
from .._torch import calls
from .._torch import package as torch_package
from .._torch.accelerator import missing_code_generator
from . import cases, functions, places
from .compare import error_difference, undisturbed
from .schedule import Schedule
from .session import Savers, Session
from .timing import quickest

_compiled: dict[str, WatchedPackage] = {}  # by the checksum of the package
_loaded: weakref.WeakKeyDictionary[Any, WatchedPackage] = weakref.WeakKeyDictionary()


def export(session: Session, original: Any, mod: Any, *args: Any, **options: Any) -> Any:
    """In place of `torch.export.export`."""
    if session.options.level != ACCURACY or not isinstance(mod, torch.nn.Module):
        return original(mod, *args, **options)
    inputs = args[0] if args else options.get("args")
    keywords = (args[1] if args[1:] else options.get("kwargs")) or {}
    rest = {name: value for name, value in options.items() if name == "strict"}
    place = places.callable_place(mod)

    def save(folder: Path) -> None:
        call = functions.pickled_call(mod, inputs, keywords)
        functions.save({"export": rest, "calls": [call]}, place, folder)

    def check(program: ExportedProgram | Exception) -> None:
        try:
            with session.pausing(), undisturbed(runs_python=True), contextlib.redirect_stdout(None):
                eager = calls.outputs_of(*copy.deepcopy((mod, inputs, keywords)))
                if isinstance(program, Exception):
                    kind, message = "compile", error_difference(program, "compile").message
                else:
                    given = copy.deepcopy((program.module(), inputs, keywords))
                    kind, message = "accuracy", difference(eager, calls.outputs_of(*given))
                    session.add(place, "export")[0].checked = 1
        except Exception as error:
            session.gap(f"the export of {place}", error)
            return
        if message:
            fault = Fault(spot=Spot(place, 0, 0), kind=kind, message=message, compiler="export")  # type: ignore[arg-type]
            session.report(fault, [("function", save)])
        session.flush()

    try:
        with session.pausing():
            program = original(mod, *args, **options)
    except Exception as error:
        check(error)
        raise
    check(program)
    return program


def compile_package(
    session: Session, original: Any, exported_program: Any, *args: Any, **options: Any
) -> Any:
    """In place of `aoti_compile_and_package`."""
    compile_it = partial(original, exported_program, *args, **options)
    if not torch_package.is_program(exported_program):
        return compile_it()  # torch says what is wrong with it
    settings = dict(options.get("inductor_configs") or {})
    return WatchedPackage(session, exported_program, settings).compile(compile_it)


def load_package(session: Session, original: Any, path: Any, *args: Any, **options: Any) -> Any:
    """In place of `aoti_load_package`."""
    loaded = original(path, *args, **options)
    if package := _compiled.get(_checksum(path)):
        _loaded[loaded] = package
    return loaded


def call(session: Session, original: Any, loaded: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of a loaded package's `__call__`."""
    run = partial(original, loaded, *args, **kwargs)
    if loaded in _loaded:
        return _loaded[loaded].call(run, args, kwargs)
    session.gap("a loaded package", "this process did not compile it, so its program is unknown")
    return run()


class WatchedPackage:
    """A check loads the package once more, so the state of the program's own stays as it is."""

    def __init__(
        self, session: Session, program: ExportedProgram, settings: dict[str, Any]
    ) -> None:
        self.session, self.program, self.settings = session, program, settings
        self.place = places.graph_place(program.graph_module, Place("", "an exported program"))
        self.entry, self.number = session.add(self.place, "aoti")
        self.schedule, self.checking = Schedule(), True
        self.kept = KeptProgram(program, settings)
        self.weights = self._weight_sums()
        self.folder = tempfile.TemporaryDirectory(dir=session.run, ignore_cleanup_errors=True)
        self.path = Path(self.folder.name, "model.pt2")

    def spot(self) -> Spot:
        return Spot(self.place, self.number, self.entry.calls)

    def compile(self, compile_it: Callable[[], Any]) -> Any:
        with self._before_crash(self.program):
            try:
                with self.session.in_compiled_code(self.spot()), self.session.pausing():
                    package = compile_it()
            except Exception as error:
                self._failed(error, "compile", self.program)
                raise
            loadable = torch_package.is_loadable(package, self.settings)
            if not (loadable and (checksum := _checksum(package))):
                self.session.gap(self.place, "its package cannot be run here")
                return package
            if isinstance(package, io.IOBase):
                self.path.write_bytes(_content(package))
            else:
                shutil.copyfile(package, self.path)
            _compiled[checksum] = self
            self._check(self.program)
        return package

    def call(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        self.session.count_call(self.entry.calls)
        self.entry.calls += 1
        program = copy.copy(self.program)
        given = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        with contextlib.suppress(ValueError):  # the call itself says which arguments are wrong
            given = given[0], reorder_kwargs(given[1], program.call_spec.in_spec)
        program._example_inputs = given
        shapes = tuple(getattr(x, "shape", None) for x in pytree.tree_leaves((args, kwargs)))
        with self._before_crash(program):
            due = self.schedule.is_due(self.entry.calls, shapes)
            if due and self.session.options.level == ACCURACY:
                self._check(program)
            try:
                with self.session.in_compiled_code(self.spot()):
                    return run()
            except Exception as error:
                self._failed(error, "run", program)
                raise

    def _check(self, program: ExportedProgram) -> None:
        accuracy = self.session.options.level == ACCURACY
        if not self.checking or not self._accepts(program):
            return
        try:
            with self.session.pausing(), undisturbed(), self.session.in_compiled_code(self.spot()):
                report = torch_package.run_package(program, str(self.path), self.settings, accuracy)
        except Exception as error:
            self._failed(error, "run", program)
            return
        if report and report.kind not in ("accuracy", "explained"):
            self.session.gap(self.place, report.message)
            return
        self.entry.checked += accuracy
        if self.session.options.diagnosing and not self.entry.timing:
            self._time(program)
        if report and report.kind == "accuracy":
            self._report("accuracy", report.message, program)
        elif report:
            self.entry.rounding = str(report.mismatches[0])
        self.session.flush()

    def _time(self, program: ExportedProgram) -> None:
        with self.session.pausing(), undisturbed(), torch.no_grad():
            runs = self._module(program), torch._inductor.aoti_load_package(str(self.path))
            args, kwargs = program.example_inputs

            def prepare(run: Any) -> Callable[[], object]:
                own_args, own_kwargs = copy.deepcopy((args, kwargs))
                return partial(run, *own_args, **own_kwargs)

            self.entry.timing = quickest(*(partial(prepare, run) for run in runs))

    def _module(self, program: ExportedProgram) -> Any:
        return copy.deepcopy(program.module())

    def _accepts(self, program: ExportedProgram) -> bool:
        """Whether eager mode takes these inputs, with the weights that were compiled in."""
        try:
            if self.weights != self._weight_sums():
                raise ValueError("the model's weights have changed since it was compiled")
            if self.entry.calls:
                with self.session.pausing(), undisturbed(runs_python=True):
                    calls.outputs_of(self._module(program), *copy.deepcopy(program.example_inputs))
        except Exception as error:
            self.session.gap(self.place, error)
            return False
        return True

    def _weight_sums(self) -> str:
        tensors = self.program.parameters()
        return str(
            [x.sum().item() for x in tensors if type(x) is torch.nn.Parameter and not x.is_meta]
        )

    def _failed(self, error: Exception, stage: str, program: ExportedProgram) -> None:
        try:
            found = error_difference(error, stage)
        except Exception as fault:
            self.session.gap(self.place, fault)
            return
        if missing := missing_code_generator(node.meta.get("val") for node in program.graph.nodes):
            self.session.gap(self.place, missing)
        elif self.checking and self._accepts(program):
            self._report(found.kind, found.message, program)

    def _report(self, kind: Kind, message: str, program: ExportedProgram) -> None:
        self.checking = False
        self.session.report(self._fault(kind, message), self._savers(program))

    def _before_crash(self, program: ExportedProgram) -> Any:
        fault = partial(self._fault, "crash", "the process dies")
        return self.session.before_crash(fault, self.spot(), self._savers(program))

    def _fault(self, kind: Kind, message: str) -> Fault:
        return Fault(spot=self.spot(), kind=kind, message=message, compiler="aoti")

    def _savers(self, program: ExportedProgram) -> Savers:
        return [("aoti", partial(self.kept.save, inputs=program.example_inputs))]


class KeptProgram:
    """Saves a program as it was before its compile, which can make dynamic sizes static."""

    def __init__(self, program: ExportedProgram, settings: dict[str, Any]) -> None:
        self.program, self.settings = program, settings
        self._file = None
        if program.range_constraints:
            # If this fails, so does the saving, which says why.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                file = tempfile.TemporaryFile()  # noqa: SIM115
                torch.export.save(program, file)
                self._file = file

    def save(self, folder: Path, inputs: Any = None) -> None:
        program = copy.copy(self.program)
        if self._file:
            self._file.seek(0)
            program = torch.export.load(self._file)
        program._example_inputs = inputs or self.program.example_inputs
        imports = cases.modules_to_import(self.program, required=False)
        with open_source(program, settings=self.settings, imports=imports) as source:
            store = next(iter(source.files.values())).parent
            case: Case = source.case.with_setup(threads=torch.get_num_threads())
            write_case(folder, Saved(case=case), store)


def _content(package: Any) -> bytes:
    position = package.tell()
    package.seek(0)
    content: bytes = package.read()
    package.seek(position)
    return content


def _checksum(package: Any) -> str:
    """Nothing, for a file that cannot be read."""
    if isinstance(package, io.IOBase):
        return hashlib.sha256(_content(package)).hexdigest() if package.readable() else ""
    with contextlib.suppress(OSError), Path(package).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
