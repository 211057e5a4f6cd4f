"""A torch.compile backend that runs on NumPy: `torch.compile(model, backend=backend)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

import aot_utils

aten = torch.ops.aten
DTYPES = {torch.float64: "f8", torch.float32: "f4", torch.int64: "i8", torch.bool: "?"}
KERNELS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b, alpha=1: a + b if alpha == 1 else a + alpha * b,
    aten.sub: lambda a, b, alpha=1: a - alpha * b,
    aten.mul: np.multiply,
    aten.div: np.divide,
    aten.neg: np.negative,
    aten.pow: np.power,
    aten.exp: np.exp,
    aten.log: np.log,
    aten.sin: np.sin,
    aten.cos: np.cos,
    aten.tanh: np.tanh,
    aten.rsqrt: lambda x: 1 / np.sqrt(x),
    aten.relu: lambda x: np.maximum(x, 0),
    aten.le: np.less_equal,
    aten.where: np.where,
    aten.mm: np.matmul,
    aten.bmm: np.matmul,
    aten.sum: lambda x, dims=(), keepdim=False: x.sum(tuple(dims) or None, keepdims=keepdim),
    aten.mean: lambda x, dims=(), keepdim=False: x.mean(tuple(dims) or None, keepdims=keepdim),
    aten.amax: lambda x, dims=(), keepdim=False: x.max(tuple(dims) or None, keepdims=keepdim),
    aten.var_mean: lambda x, dims, correction, keepdim=False: (
        x.var(tuple(dims), ddof=correction, keepdims=keepdim),
        x.mean(tuple(dims), keepdims=keepdim),
    ),
    aten.view: np.reshape,
    aten.permute: np.transpose,
    aten.alias: lambda x: x,
    aten.unsqueeze: np.expand_dims,
    aten.expand: lambda x, size: np.broadcast_to(x, np.broadcast_shapes(x.shape, np.abs(size))),
    aten.clone: np.copy,
    aten.scalar_tensor: np.array,
}
IGNORED = {"memory_format", "dtype", "layout", "device"}  # `run_node` sets each result's dtype.
UNDERSTOOD = IGNORED | {"alpha", "correction", "keepdim"}


def supported(node: fx.Node) -> bool:
    values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
    values = [part for v in values for part in (v if isinstance(v, tuple) else [v])]
    return (
        getattr(node.target, "overloadpacket", None) in KERNELS
        and node.target is not aten.view.dtype
        and node.kwargs.keys() <= UNDERSTOOD
        and all(torch.is_tensor(v) and v.is_cpu and v.dtype in DTYPES for v in values)
    )


class NumpyInterpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if not hasattr(node.target, "overloadpacket"):  # Inputs, outputs and getitem.
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        kwargs = {name: value for name, value in kwargs.items() if name not in IGNORED}
        result = KERNELS[node.target.overloadpacket](*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(map(np.asarray, result))
        return np.asarray(result, DTYPES[node.meta["val"].dtype])


def to_numpy(gm: fx.GraphModule, example_inputs: list[torch.Tensor]) -> Callable[..., Any]:
    def run(args: list[Any]) -> list[torch.Tensor]:
        args[:] = [tensor.numpy(force=True) for tensor in args]
        with np.errstate(all="ignore"):
            return [torch.from_numpy(array) for array in NumpyInterpreter(gm).boxed_run(args)]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


DECOMPOSED = ["core", aten.addmm, aten._softmax, aten._log_softmax, aten.native_layer_norm]
backend = aot_utils.make_backend(
    to_numpy, decompositions=DECOMPOSED, simple=True, supported=supported
)
