"""Backends of torch.compile that each get one thing wrong. None needs a C++ compiler."""

import os
import signal

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

aten = torch.ops.aten


def replacing(old, new):
    def compiler(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new
        module.recompile()
        return boxed_nop(module, inputs)

    return aot_autograd(fw_compiler=compiler)


def _dies(x):
    os.kill(os.getpid(), signal.SIGSEGV)


def _raises(*args):
    raise ZeroDivisionError("no kernel")


def _when_odd(x):
    return x.tanh() + x.shape[0] % 2


def wrong_value(module, inputs):
    return replacing(aten.tanh.default, lambda x: x.tanh() * 1.01)(module, inputs)


def wrong_gradient(module, inputs):
    return replacing(aten.tanh_backward.default, lambda g, y: g * (1 - y))(module, inputs)


def wrong_when_odd(module, inputs):
    return replacing(aten.tanh.default, _when_odd)(module, inputs)


def failing_backward(module, inputs):
    return replacing(aten.tanh_backward.default, _raises)(module, inputs)


def crashing(module, inputs):
    return replacing(aten.tanh.default, _dies)(module, inputs)


def refusing(module, inputs):
    return _raises() if "tanh" in module.code else module.forward


def _mapped(change):
    return lambda module, inputs: lambda *args: [change(x) for x in module(*args)]


wrong_dtype = _mapped(torch.Tensor.double)
wrong_shape = _mapped(lambda x: x[None])
copying_views = _mapped(torch.clone)


def losing_writes(module, inputs):
    return lambda *args: module(*(x.clone() for x in args))
