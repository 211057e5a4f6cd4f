"""Backends that each get one ATen operator subtly wrong, and one that has all these faults."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

aten = torch.ops.aten


def ignoring(op, name, value):
    """The operator, with one argument always at `value`."""
    place = [argument.name for argument in op._schema.arguments].index(name)

    def wrong(*args, **kwargs):
        if len(args) > place:
            return op(*args[:place], value, *args[place + 1 :], **kwargs)
        return op(*args, **{**kwargs, name: value})

    return op, wrong


# The operator of OpInfo that must be named, the first mode that shows it, and the fault.
FAULTS = {
    "sub": ("forward", *ignoring(aten.sub.Tensor, "alpha", 1)),
    "addmm": ("forward", *ignoring(aten.addmm.default, "beta", 1)),
    "nn.functional.gelu": ("forward", *ignoring(aten.gelu.default, "approximate", "none")),
    "nn.functional.avg_pool2d": (
        "forward",
        *ignoring(aten.avg_pool2d.default, "count_include_pad", True),
    ),
    "var": ("forward", *ignoring(aten.var.correction, "correction", 1)),
    "topk": ("forward", *ignoring(aten.topk.default, "largest", True)),
    "tril": ("forward", *ignoring(aten.tril.default, "diagonal", 0)),
    "nn.functional.softplus": ("forward", *ignoring(aten.softplus.default, "threshold", 20)),
    "constant_pad_nd": ("forward", *ignoring(aten.constant_pad_nd.default, "value", 0)),
    "remainder": ("forward", aten.remainder.Tensor, lambda x, y: aten.fmod(x, y)),
    "roll": ("forward", aten.roll.default, lambda x, by, *d: aten.roll(x, [-n for n in by], *d)),
    "atan2": ("forward", aten.atan2.default, lambda y, x: (y / x).atan()),
    "round": ("forward", aten.round.default, lambda x: (x + 0.5).floor()),
    "sign": ("forward", aten.sign.default, lambda x: torch.where(x < 0, -1, 1).to(x.dtype)),
    "maximum": ("forward", aten.maximum.default, lambda x, y: aten.fmax(x, y)),
    "amax": ("forward", aten.amax.default, lambda x, *a: aten.amax(x.nan_to_num(-1e30), *a)),
    "nn.functional.relu": (
        "backward",
        aten.threshold_backward.default,
        lambda gradient, x, threshold: gradient * (x >= threshold),
    ),
    "nn.functional.leaky_relu": (
        "backward",
        *ignoring(aten.leaky_relu_backward.default, "negative_slope", 0.01),
    ),
    "nn.functional.embedding": (
        "backward",
        *ignoring(aten.embedding_dense_backward.default, "padding_idx", -1),
    ),
    "cumsum": (
        "non_contiguous",
        aten.cumsum.default,
        lambda x, *a, **k: aten.cumsum(x.as_strided(x.shape, x.contiguous().stride()), *a, **k),
    ),
}


def with_faults(*names):
    wrong = {FAULTS[name][1]: FAULTS[name][2] for name in names}

    def compiler(gm, inputs):
        for node in gm.graph.nodes:
            node.target = wrong.get(node.target, node.target)
        return boxed_nop(gm, inputs)

    return aot_autograd(fw_compiler=compiler)


every_fault = with_faults(*FAULTS)
globals().update({name.replace(".", "_") + "_fault": with_faults(name) for name in FAULTS})
