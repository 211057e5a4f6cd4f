"""Measure aot-utils beside AOTAutograd alone and torch's own helper."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import subprocess
import sys
import time
import timeit
import weakref
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from functorch.compile import make_boxed_compiler
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

import aot_utils

EXAMPLE = "packages/aot-utils/examples/numpy_backend.py:backend"


def unchanged(gm: torch.fx.GraphModule, example_inputs: object) -> torch.fx.GraphModule:
    return gm


def call() -> None:
    """Microseconds a call over bare aot_autograd on the same graph: the least of 300 turns each."""
    a, b = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    backends: dict[str, Any] = {
        "aot_autograd": aot_autograd(fw_compiler=aot_utils.make_boxed_compiler(unchanged)),
        "with torch's boxed_nop": aot_autograd(fw_compiler=boxed_nop),
        "make_backend": aot_utils.make_backend(unchanged),
        "simple=True": aot_utils.make_backend(unchanged, simple=True),
    }
    for title, dynamic, weight in (
        ("inference", False, a),
        ("dynamic", True, a),
        ("forward", False, b),
    ):
        torch.compiler.reset()
        runs: dict[str, Callable[[], object]] = {}
        for name, backend in backends.items():
            # A function of its own, so that Dynamo does not first try the others' guards.
            f = eval("lambda x, w: ((x @ w).relu().t(), x.sin())")
            compiled = torch.compile(f, backend=backend, dynamic=dynamic)
            runs[name] = functools.partial(compiled, a, weight)
        best = dict.fromkeys(runs, float("inf"))
        for _ in range(300):
            for name, run in runs.items():
                best[name] = min(best[name], timeit.timeit(run, number=30) / 30 * 1e6)
        bare = best.pop("aot_autograd")
        others = "; ".join(f"{name} {us - bare:+.1f}" for name, us in best.items())
        print(f"{title:10} aot_autograd {bare:.1f} us; {others}")


def held() -> None:
    """Of 20 saved tensors, those alive at the last operator of the backward."""
    backends = {
        "torch's make_boxed_compiler": aot_autograd(fw_compiler=make_boxed_compiler(unchanged)),
        "torch's boxed_nop": aot_autograd(fw_compiler=boxed_nop),
        "torch's aot_eager": "aot_eager",
        "aot-utils' make_boxed_compiler": aot_autograd(
            fw_compiler=aot_utils.make_boxed_compiler(unchanged)
        ),
        "aot-utils' make_backend": aot_utils.make_backend(unchanged),
    }
    for name, backend in backends.items():
        torch.compiler.reset()
        print(f"{name:31} {_alive(backend)}")


def _alive(backend: Any) -> int:
    saved: list[weakref.ref[Any]] = []
    counts: list[int] = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op is torch.ops.aten.cos.default:
                counts.append(sum(storage() is not None for storage in saved))
            return op(*args, **(kwargs or {}))

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    chain = torch.compile(eval("lambda x: x" + ".sin()" * 20), backend=backend)
    chain(torch.ones(4, requires_grad=True)).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = chain(torch.ones(4, requires_grad=True)).sum()
    with Watch():
        loss.backward()
    return counts[-1]


def checker() -> None:
    """A full run on aot_eager against `import torch._dynamo`: the medians of 3 turns."""
    commands = (["-c", "import torch._dynamo"], ["-m", "aot_utils", "check", "aot_eager"])
    seconds: list[list[float]] = [[], []]
    for _ in range(3):
        for command, times in zip(commands, seconds, strict=True):
            start = time.perf_counter()
            result = subprocess.run([sys.executable, *command], capture_output=True)
            assert result.returncode in (0, 1), result.stderr  # Torch's own faults give 1.
            times.append(time.perf_counter() - start)
    importing, checking = map(median, seconds)
    print(f"{checking:.1f} s, {checking / importing:.1f}x the import's {importing:.1f} s")


def one_region(gm: torch.fx.GraphModule, example_inputs: object, **settings: Any) -> Any:
    """`regional` with the whole graph marked. Without a mark it would run everything in eager."""
    _, label = _region_label()
    for node in gm.graph.nodes:
        if node.op not in ("placeholder", "output"):
            node.meta["custom"] = {**label, **node.meta.get("custom", {})}
    return torch._dynamo.lookup_backend("regional")(gm, example_inputs, **settings)


@functools.cache
def _region_label() -> tuple[object, dict[str, Any]]:
    """A marked function, which must stay alive, and the label that it puts on its nodes."""
    import regional_inductor

    marked, label = regional_inductor.region(lambda x: x + 1), {}

    def read_label(gm: torch.fx.GraphModule, example_inputs: object) -> torch.fx.GraphModule:
        for node in gm.graph.nodes:
            label.update(node.meta.get("custom", {}))
        return gm

    torch.compile(marked, backend=read_label, fullgraph=True)(torch.ones(1))
    assert label, "region() no longer labels nodes"
    return marked, label


def table() -> None:
    """The checker's results for the backends that are installed."""
    backends = ["eager", "aot_eager", "inductor", EXAMPLE]
    known = torch.compiler.list_backends(exclude_tags=())
    backends += [f"{__file__}:one_region"] if "regional" in known else []
    backends += ["npugraph"] if "npugraph" in known else []
    backends += ["openvino"] if importlib.util.find_spec("openvino") else []
    for backend in backends:
        print(aot_utils.check_backend(backend), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (call, held, checker, table)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        if name not in parts:
            parser.error(f"no part is named {name}")
        print(f"\n{name}: {parts[name].__doc__}", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
