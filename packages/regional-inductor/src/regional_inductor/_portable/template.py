"""A variant with descriptions in the place of this process's objects, and the way back."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import importlib
import marshal
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

from .._guards.check import (
    OTHER_OBJECTS,
    Call,
    Check,
    Guard,
    Mismatch,
    explain,
    next_value,
    same,
    shown,
)
from .._guards.describe import NotPortableError, describe
from .._guards.program import Program
from .._torch import packing
from .._torch.extra_guards import namespace_for
from .._torch.frames import TracedVariant, Variant, graph_names

# Stands for a module's dict, where a name would stand for the module.
_DICT_OF = "vars:"
_NAME = re.compile(r"[\w-]+")


@dataclass(eq=False)
class Template:
    """`guards` are expressions, whether they test identity, and descriptions of their values.

    `same` says which of the values that are tested by identity were one object. `imports` are the
    globals of guards and bytecode. `adapters` are the names of PEFT adapters in the block, and
    `literals` the names that its code spells out.
    """

    guards: Sequence[tuple[str, bool, str]]
    same: Sequence[int]
    imports: Mapping[str, str]
    code: CodeType
    graph: Callable[..., Any] | bytes
    adapters: Sequence[str]
    literals: Sequence[str]
    _renamed: deque[Variant] = field(default_factory=deque)
    _unpacked: Callable[..., Any] | None = None
    _failed: dict[int, Program] = field(default_factory=dict)

    @classmethod
    def of(cls, variant: TracedVariant) -> Template:
        """Raises `NotPortableError` if guards or bytecode need objects that cannot be described."""
        if variant.traced.obstacle or not variant.check:
            raise NotPortableError(variant.traced.obstacle)
        guards = [(g.expression, g.by_identity, describe(g.expected)) for g in variant.check.guards]
        objects = [guard.expected for guard in variant.check.guards if guard.by_identity]
        code, namespace = variant.run.__code__, variant.run.__globals__
        text = repr([guards, code.co_consts])
        if set(re.findall(r"\d+", text)) & {str(id(value)) for value in objects}:
            raise NotPortableError("it uses the address of an object")
        [graph] = graph_names(code)
        used = {*re.findall(r"G\['(\w+)'\]", text), *code.co_names} & namespace.keys()
        imports = {name: _import_name(namespace[name]) for name in sorted(used - {graph})}
        literals = sorted(filter(_NAME.fullmatch, variant.traced.literals))
        return cls(
            guards, same(objects), imports, code, namespace[graph], variant.adapters, literals
        )

    def to_data(self) -> dict[str, Any]:
        """JSON's types, and bytes under `body`."""
        if any(isinstance(constant, CodeType) for constant in self.code.co_consts):
            raise NotPortableError("it creates a function that outlives the call")
        graph = self.graph if isinstance(self.graph, bytes) else packing.pack(self.graph)
        code = marshal.dumps(self.code.replace(co_consts=(), co_filename="<loaded block>"))
        names = "guards", "same", "imports", "adapters", "literals"
        body = pickle.dumps((code, self.code.co_consts, graph))
        return {name: getattr(self, name) for name in names} | {"body": body}

    @classmethod
    def from_data(cls, body: bytes, **data: Any) -> Template:
        code, constants, graph = pickle.loads(body)
        return cls(code=marshal.loads(code).replace(co_consts=constants), graph=graph, **data)

    def bind(self, call: Call, adapters: Sequence[str]) -> Variant | Mismatch:
        """The variant for this process's objects, if those of `call` fit the descriptions."""
        names = dict(zip(self.adapters, adapters, strict=False))
        names = {old: new for old, new in names.items() if old != new}
        spelled = {*names, *names.values()}
        if not names or spelled & {*self.literals} or not all(map(_NAME.fullmatch, spelled)):
            return self._bind(call, self)
        variant = self._bind(call, self._with_names(names))
        if isinstance(variant, Variant):
            # A server may go through any number of adapters, and each miss tries every variant.
            variant.is_renamed = True
            self._renamed.append(variant)
            if len(self._renamed) > 16:
                self._renamed.popleft().discard()
        return variant

    def _with_names(self, names: Mapping[str, str]) -> Template:
        """PEFT uses an adapter's name only as a key, so code for one name is right for another."""

        def rename(text: str) -> str:
            return re.sub(r"'([\w-]+)'", lambda found: repr(names.get(found[1], found[1])), text)

        constants = [names.get(c, c) if type(c) is str else c for c in self.code.co_consts]
        return dataclasses.replace(
            self,
            guards=[(rename(text), identity, rename(was)) for text, identity, was in self.guards],
            _failed={},
            code=self.code.replace(co_consts=tuple(constants)),
        )

    @functools.cached_property
    def _program(self) -> Program:
        return Program(text for text, _, _ in self.guards)

    def _bind(self, call: Call, form: Template) -> Variant | Mismatch:
        try:
            globals_ = {alias: _imported(name) for alias, name in self.imports.items()}
        except ImportError as error:
            return Mismatch(0, f"the module {error.name} is missing")
        namespace = namespace_for(globals_)
        # A call that no code fits comes here every time, and mostly fails where one did before.
        for number, program in sorted(form._failed.items()):
            text, _, description = form.guards[number]
            if shown(value := next_value(program.read(namespace, call))) != description:
                return Mismatch(number, explain(text, value, description))
        values, guards = form._program.read(namespace, call), []
        for number, (text, by_identity, description) in enumerate(form.guards):
            value = next_value(values)
            if shown(value) != description:
                form._failed[number] = Program([text])
                return Mismatch(number, explain(text, value, description))
            guards.append(Guard(text, value if by_identity else _kept(value), by_identity))
        if same(guard.expected for guard in guards if guard.by_identity) != list(self.same):
            return Mismatch(len(guards), OTHER_OBJECTS)
        if self._unpacked is None:
            graph = self.graph
            self._unpacked = packing.unpack(graph) if isinstance(graph, bytes) else graph
        globals_ |= {"__builtins__": builtins, graph_names(self.code)[0]: self._unpacked}
        return Variant(Check(guards, namespace, call, form._program), form.code, globals_)


def _kept(value: Any) -> Any:
    return value.copy() if type(value) in (list, set) else value


def _import_name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    modules: Iterable[tuple[str, Any]] = list(sys.modules.items())
    for name, module in modules:
        if type(module) is ModuleType and vars(module) is value:
            return _DICT_OF + name
    raise NotPortableError(f"its bytecode holds one particular {type(value).__qualname__}")


def _imported(name: str) -> Any:
    module = importlib.import_module(name.removeprefix(_DICT_OF))
    return vars(module) if name.startswith(_DICT_OF) else module
