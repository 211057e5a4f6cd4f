"""`region`: a mark that labels the nodes which Dynamo traces for a function.

The function is traced inline like any other, so mutation, aliasing and side effects mean what they
always do, and a backend that does not know the labels compiles the same graph as without them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Literal, TypeVar, overload

from torch import fx, nn

from .._torch import graphs
from .._torch.context import at_trace_time
from .._warning import warn
from .settings import Compiler, Settings, checked

Target = TypeVar("Target", bound=Callable[..., Any])
Choice = Compiler | Literal["inductor"]

# In `node.meta["custom"]`, which AOTAutograd hands on: the innermost mark's key and a call number.
_LABEL = "regional_inductor"


@dataclass(frozen=True, eq=False)
class Mark:
    name: str
    settings: Settings


_marks: weakref.WeakValueDictionary[str, Mark] = weakref.WeakValueDictionary()
_serials = itertools.count()


@overload
def region(
    target: Target,
    /,
    *,
    options: Mapping[str, Any] | None = None,
    forward: Choice = "inductor",
    backward: Choice = "inductor",
) -> Target: ...
@overload
def region(
    *,
    options: Mapping[str, Any] | None = None,
    forward: Choice = "inductor",
    backward: Choice = "inductor",
) -> Callable[[Target], Target]: ...
def region(
    target: Any = None,
    /,
    *,
    options: Mapping[str, Any] | None = None,
    forward: Choice = "inductor",
    backward: Choice = "inductor",
) -> Any:
    """Mark a function, module or module class for `torch.compile(..., backend="regional")`.

    A function gets a new wrapper. A module or class is changed in place, and returned.

    Args:
        target: What to mark. Leave it out to get a decorator.
        options: Inductor options for both directions.
        forward: For the forward pass and inference: `"inductor"`, a dict of Inductor options (over
            `options`), a function `compiler(graph_module, example_inputs)` that returns a callable,
            or None to run as traced.
        backward: The same for the backward pass.
    """
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict of Inductor options, not {options!r}")
    common = checked("options", options or {})
    assert isinstance(common, Mapping)
    settings = Settings(checked("forward", forward), checked("backward", backward)).over(common)
    return (
        functools.partial(_mark, settings=settings) if target is None else _mark(target, settings)
    )


def _mark(target: Any, settings: Settings) -> Any:
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _wrap(target.forward, target.__name__, settings)  # type: ignore[method-assign]
        return target
    if isinstance(target, nn.Module):
        forward = target.forward
        name = type(target).__name__
        if isinstance(forward, MethodType):
            target.forward = MethodType(_wrap(forward.__func__, name, settings), forward.__self__)
        else:
            target.forward = _wrap(forward, name, settings)
        return target
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"region marks a function, a module or a module class, not {target!r}")
    return _wrap(target, getattr(target, "__name__", type(target).__name__), settings)


def _wrap(function: Callable[..., Any], name: str, settings: Settings) -> Callable[..., Any]:
    # A second mark replaces the first. The identity test keeps other decorators in place.
    if getattr(function, "_regional_wrapper", None) is function:
        function = function.__wrapped__  # type: ignore[attr-defined]
    key = f"{name}#{next(_serials)}"

    def marked(*args: Any, **kwargs: Any) -> Any:
        # The test makes Dynamo guard on the key, which the callbacks read.
        if key != "":
            at_trace_time(_enter)
        result = function(*args, **kwargs)
        at_trace_time(_leave)
        return result

    # Dynamo counts recompiles for each code object, so marks must not share one.
    code = marked.__code__.replace(co_name=f"region_{name}")
    wrapper: Any = FunctionType(code, globals(), closure=marked.__closure__)
    functools.update_wrapper(wrapper, function, updated=())
    wrapper._regional_wrapper = wrapper
    wrapper._regional_mark = _marks[key] = Mark(name, settings)
    return wrapper  # type: ignore[no-any-return]


def _open_calls(graph: fx.Graph) -> list[fx.Node | None]:
    """For a graph being traced, the last node before each marked call that has not returned."""
    calls: list[fx.Node | None] = vars(graph).setdefault("regional_open_calls", [])
    return calls


def _enter(context: Any) -> None:
    graph = context.graph()
    _open_calls(graph).append(next(iter(reversed(graph.nodes)), None))


def _leave(context: Any) -> None:
    graph = context.graph()
    key = context.get_local("key").as_python_constant()
    if not _open_calls(graph):
        warn(
            f"the region {_marks[key].name} has a graph break, so it is not compiled as a region. "
            "fullgraph=True shows where."
        )
        return
    nodes = graphs.nodes_after(graph, _open_calls(graph).pop())
    for node in nodes:
        if node.op != "placeholder":
            label = f"{key}@{nodes[-1].name}"
            node.meta["custom"] = {_LABEL: label, **node.meta.get("custom", {})}


def label_of(node: fx.Node) -> str | None:
    """Equal for the nodes of one call of a marked function, and None outside any."""
    label: str | None = (node.meta.get("custom") or {}).get(_LABEL)
    return label


def mark_of(label: str) -> Mark:
    return _marks[label.rpartition("@")[0]]
