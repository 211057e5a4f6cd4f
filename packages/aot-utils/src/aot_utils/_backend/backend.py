"""From a function that compiles a graph to a whole `torch.compile` backend."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import fx

from .. import _graphs
from .._common.text import error_line
from .._torch import autograd, basics, composites
from ..calling import Boxed, make_boxed_func
from . import partition
from .fallbacks import Division, Fallback, FallbackError, FallbackWarning, log, place_of
from .simplify import simplified
from .specialize import for_each_shape
from .tokens import without_token
from .values import conforming, value_of

__all__ = ["Backend", "make_backend"]

Compiler = Callable[..., Callable[..., Any]]
Decompositions = Literal["core"] | Mapping[Any, Callable[..., Any]] | Iterable[Any]
_PARAMETER = "aot_utils_is_parameter"


def make_backend(
    compiler: Compiler,
    *,
    backward_compiler: Compiler | None = None,
    inference_compiler: Compiler | None = None,
    decompositions: Decompositions | None = None,
    simple: bool = False,
    specialize: bool | None = None,
    supported: Collection[Any] | Callable[[fx.Node], bool] | None = None,
    recompute: bool = False,
    strict: bool = False,
) -> Backend:
    """Return a backend for `torch.compile` that compiles each graph with `compiler`.

    `compiler(gm, example_inputs)` gets a functional graph of ATen operators and fake inputs, and
    returns a callable, boxed or not. It also gets each of these keywords that it names: `options`
    and `mode` (the user's), `kind` (`"forward"`, `"backward"` or `"inference"`), and `parameters`
    (the positions of the inputs that are parameters).

    Args:
        backward_compiler: For backward graphs, in place of `compiler`.
        inference_compiler: For graphs that have no backward, in place of `compiler`.
        decompositions: `"core"` for core ATen; or a table from operators to functions; or a list
            of those two and of operators that torch should decompose.
        simple: Give the compiler only graphs with no None, duplicate, pass-through or view
            outputs, no unused inputs and no effect tokens.
        specialize: Give it fixed sizes, and call it once for each shape. By default as `simple`.
        supported: The operators that it can compile, or a predicate. Others run in PyTorch.
            Those in a set reach the compiler whole: composite ones, and those in `"core"`.
        recompute: Save fewer tensors for the backward, which then computes cheap ones again.
        strict: Raise `FallbackError` where anything would run in PyTorch instead.
    """
    compilers = {
        "forward": compiler,
        "backward": backward_compiler or compiler,
        "inference": inference_compiler or compiler,
    }
    for given in compilers.values():
        if not callable(given):
            raise TypeError(f"a compiler is a function of (gm, example_inputs), not {given!r}")
    test = _support_test(supported)
    return Backend(
        compilers,
        _table(decompositions, test.targets if isinstance(test, _Listed) else ()),
        simple,
        simple if specialize is None else specialize,
        test,
        recompute,
        strict,
    )


@dataclass(eq=False, repr=False)
class Backend:
    """What `make_backend` returns. Pass it as `torch.compile(..., backend=...)`."""

    _compilers: dict[str, Compiler]
    _decompositions: Callable[[], dict[Any, Callable[..., Any]]]
    _simple: bool
    _specialize: bool
    _supported: Callable[[fx.Node], bool] | None
    _recompute: bool
    _strict: bool
    fallbacks: list[Fallback] = field(default_factory=list)
    """What has been left to PyTorch so far, each once."""

    def __post_init__(self) -> None:
        self.__name__ = getattr(self._compilers["forward"], "__name__", "backend")

    def __repr__(self) -> str:
        return f"make_backend({self.__name__})"

    def __call__(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        for name, value in (("options", options), ("mode", mode)):
            if value and not any(_takes(c, name) for c in self._compilers.values()):
                message = f"{self.__name__} takes no {name}, so {value!r} has no effect"
                if self._strict:
                    raise TypeError(message)
                warnings.warn(message, stacklevel=1)
        is_parameter = [isinstance(value, torch.nn.Parameter) for value in example_inputs]
        parameters = frozenset(index for index, flag in enumerate(is_parameter) if flag)
        parts: dict[Any, Any] = {}
        compilers: dict[str, Callable[..., Any]] = {
            kind: _Compile(self, kind, dict(options or {}), mode, parameters, parts).graph
            for kind in self._compilers
        }
        table = self._decompositions()
        listed = self._supported if isinstance(self._supported, _Listed) else _Listed(set(), set())
        whole = [op for op in listed.targets - table.keys() if composites.is_composite(op)]
        with composites.kept_whole(whole, listed.as_given, parts):
            return autograd.compile_with_autograd(
                gm, example_inputs, compilers, table, self._recompute
            )

    def _fall_back(self, fallbacks: Iterable[Fallback], cause: Exception | None = None) -> None:
        distinct = list(dict.fromkeys(fallbacks))
        if self._strict and distinct:
            listed = "; ".join(map(str, distinct))
            raise FallbackError(
                f"{self.__name__} is strict, and cannot compile {listed}"
            ) from cause
        for fallback in distinct:
            if fallback not in self.fallbacks:
                self.fallbacks.append(fallback)
            # Python shows each text once, unless the user asks otherwise.
            message = f"{self.__name__} falls back to PyTorch for {fallback}"
            warnings.warn(message, FallbackWarning, stacklevel=1)


@dataclass
class _Compile:
    """The steps for one of AOTAutograd's graphs."""

    backend: Backend
    kind: str
    options: dict[str, Any]
    mode: str | None
    dynamo_parameters: frozenset[int]
    # For each operator, the listed composite one that could not be kept and so became it.
    parts: Mapping[Any, Any]

    def graph(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        for node, value in zip(_graphs.inputs(gm.graph), example_inputs, strict=True):
            node.meta[_PARAMETER] = autograd.is_parameter(node, self.dynamo_parameters)
            node.meta.setdefault("val", value)
        composites.restore(gm)
        with composites.decomposing():  # The compiler may trace the graph again, as it sees fit.
            return for_each_shape(gm, self._shape) if self.backend._specialize else self._shape(gm)

    def _shape(self, gm: fx.GraphModule) -> Boxed:
        if self.backend._supported is None:
            return self._piece(gm)
        gm = _graphs.copied(gm)
        unsupported = partition.unsupported_nodes(gm, self.backend._supported)
        if not unsupported:
            return self._piece(gm)
        left = list(filter(partition.does_work, unsupported))
        log.debug(Division(self.kind, 0, tuple(map(_name, left))))
        self.backend._fall_back(
            Fallback(_name(node), self._why_not(node), self.kind, *place_of(node)) for node in left
        )
        return partition.in_pieces(gm, unsupported, self._partitioned_piece)

    def _why_not(self, node: fx.Node) -> str:
        whole = self.parts.get(node.target)
        return "not supported" + (f"; list it, as {whole} is traced to it" if whole else "")

    def _partitioned_piece(self, gm: fx.GraphModule) -> Boxed:
        outputs = _graphs.outputs(gm.graph)
        return self._piece(gm) if self.backend._simple else conforming(self._piece(gm), outputs)

    def _piece(self, gm: fx.GraphModule) -> Boxed:
        return (
            simplified(gm, self._call_compiler) if self.backend._simple else self._call_compiler(gm)
        )

    def _call_compiler(self, gm: fx.GraphModule) -> Boxed:
        compiler, inputs = self.backend._compilers[self.kind], _graphs.inputs(gm.graph)
        known = {
            "options": dict(self.options),
            "mode": self.mode,
            "kind": self.kind,
            "parameters": tuple(i for i, node in enumerate(inputs) if node.meta.get(_PARAMETER)),
        }
        keywords = {name: value for name, value in known.items() if _takes(compiler, name)}
        # A compiler that fails may have changed the graph by then.
        untouched = _graphs.copied(gm)
        operators = tuple(map(_name, filter(partition.does_work, partition.operators(gm))))
        try:
            # Tensors that the compiler makes for itself must be real ones.
            with autograd.unset_fake_temporarily():
                compiled = compiler(gm, [value_of(node) for node in inputs], **keywords)
            log.debug(Division(self.kind, len(operators), ()))
        except Exception as error:
            log.debug(Division(self.kind, 0, operators))
            reason = f"the compiler raised {error_line(error)}"
            place = place_of(*untouched.graph.nodes)
            self.backend._fall_back([Fallback(None, reason, self.kind, *place)], error)
            compiled = untouched
        if not callable(compiled):
            raise TypeError(f"{self.backend.__name__} returned {compiled!r}, not a callable")
        return make_boxed_func(compiled)


def _name(node: fx.Node) -> str:
    return str(without_token(node).target)


def _takes(compiler: Compiler, keyword: str) -> bool:
    try:
        parameters = list(inspect.signature(compiler).parameters.values())
    except (TypeError, ValueError):
        return False
    # Not `**kwargs`: a compiler that passes those on would pass these on too.
    named = (p for p in parameters[2:] if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
    return any(parameter.name == keyword for parameter in named)


def _table(
    given: Decompositions | None, kept: Collection[Any]
) -> Callable[[], dict[Any, Callable[..., Any]]]:
    """A function that builds the table. Mistakes are raised now, but the work is deferred."""
    is_one = isinstance(given, str | Mapping) or basics.overloads(given)
    parts: list[Any] = [given] if is_one else list(given or ())
    for part in parts:
        if part == "core" or isinstance(part, Mapping):
            continue
        if not basics.overloads(part):
            raise ValueError(f'decompositions are "core", tables or operators, not {part!r}')
        if not autograd.get_decompositions([part]):
            raise ValueError(f"torch has no decomposition of {part}")
    return partial(_merged, parts, kept)


def _merged(parts: Sequence[Any], kept: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for part in parts:
        if isinstance(part, Mapping):
            table |= {op: f for key, f in part.items() for op in basics.overloads(key) or [key]}
        elif isinstance(part, str):
            core = dict(autograd.core_aten_decompositions().items())
            table |= {op: function for op, function in core.items() if op not in kept}
        else:
            table |= autograd.get_decompositions([part])
    return table


def _support_test(supported: Any) -> Callable[[fx.Node], bool] | None:
    if supported is None or (callable(supported) and not basics.overloads(supported)):
        return supported  # type: ignore[no-any-return]
    if not isinstance(supported, Collection) or not all(map(callable, supported)):
        raise TypeError(
            f"supported is a set of operators or a predicate on nodes, not {supported!r}"
        )
    targets = {op for target in supported for op in basics.overloads(target) or [target]}
    return _Listed(targets, set(supported))


@dataclass(frozen=True)
class _Listed:
    targets: set[Any]
    as_given: set[Any]

    def __call__(self, node: fx.Node) -> bool:
        return node.target in self.targets
