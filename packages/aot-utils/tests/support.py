import subprocess
import sys
import weakref
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._library.effects import EffectType

from aot_utils import _graphs

aten = torch.ops.aten
EXAMPLE = Path(__file__).parent.parent / "examples" / "numpy_backend.py"
heard = []


@torch.library.custom_op("aot_utils_tests::shout", mutates_args=())
def shout(x: torch.Tensor, word: str) -> torch.Tensor:
    heard.append(word)
    return x + 1


shout.register_fake(lambda x, word: torch.empty_like(x))
shout.register_autograd(lambda _, gradient: (shout(gradient, "back") - 1, None))
shout.register_effect(EffectType.ORDERED)


def cli(*args, cwd=None):
    command = [sys.executable, "-m", "aot_utils", *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1500)


def aot_graphs(function, *args, **settings):
    """The graphs that AOTAutograd makes of `function`, by kind, each with real inputs for it."""
    graphs = {}

    def keep(kind):
        def compiler(gm, _):
            copy, run = _graphs.copied(gm), boxed_nop(gm, [])

            def noting(inputs):
                graphs[kind] = copy, list(inputs)
                return run(inputs)

            noting._boxed_call = True
            return noting

        return compiler

    kinds = {"fw": "forward", "bw": "backward", "inference": "inference"}
    backend = aot_autograd(**{f"{short}_compiler": keep(kind) for short, kind in kinds.items()})
    result = torch.compile(function, backend=backend, fullgraph=True, **settings)(*args)
    if torch.is_tensor(result) and result.requires_grad:
        result.sum().backward()
    return graphs


def alive_at_last_operator(backend):
    """How many of the 20 tensors that a chain has saved are alive at the end of its backward."""
    saved, counts = [], []

    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is aten.cos.default:
                counts.append(sum(reference() is not None for reference in saved))
            return op(*args, **(kwargs or {}))

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    compiled = torch.compile(chain, backend=backend)
    compiled(torch.ones(4, requires_grad=True)).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = compiled(torch.ones(4, requires_grad=True)).sum()
    with Watch():
        loss.backward()
    assert len(saved) == len(counts) == 20
    return counts[-1]
