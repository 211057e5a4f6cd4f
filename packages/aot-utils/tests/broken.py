"""Backends with one deliberate fault each. All give the right output for a plain first call."""

import ctypes
import logging
import os
import time

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def boxed(function):
    def run(args):
        return function(*args)

    run._boxed_call = True
    return run


def tensors(function, values):
    return tree_map_only(torch.Tensor, function, values)


def bakes_in_the_first_result(gm, _):
    first = []
    return lambda *args: (first or first.append(gm(*args)) or first)[0]


def computes_doubles_as_floats(gm, _):
    return lambda *args: tensors(
        lambda y: y.float().double() if y.dtype == torch.float64 else y, gm(*args)
    )


def ones_for_the_incoming_gradient(gm, inputs):
    def backward(gm, _):
        return boxed(lambda *args: gm(*args[:-1], torch.ones_like(args[-1])))

    return aot_autograd(fw_compiler=lambda gm, _: boxed(gm), bw_compiler=backward)(gm, inputs)


def merges_equal_outputs(gm, _):
    def run(*args):
        results = gm(*args)
        return [next(z for z in results if torch.equal(y, z)) for y in results]

    return run


def drops_graphs_without_outputs(gm, _):
    return gm if gm.graph.output_node().all_input_nodes else lambda *args: ()


def bakes_in_sizes(gm, _):
    first = []

    def run(*args):
        first.extend(args[len(first) :])
        return gm(
            *(old if isinstance(new, int) else new for old, new in zip(first, args, strict=True))
        )

    return run


def specialises_sizes(gm, inputs):
    [int(value) for value in inputs if isinstance(value, torch.SymInt)]
    return gm


def makes_inputs_contiguous(gm, _):
    return lambda *args: gm(*tensors(lambda x: x.contiguous(), args))


def freezes_parameters(gm, inputs):
    frozen = {
        i: x.detach().clone() for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)
    }
    return lambda *args: gm(*(frozen.get(i, x) for i, x in enumerate(args)))


def copies_outputs(gm, _):
    return lambda *args: tensors(torch.clone, gm(*args))


def ignores_offsets(gm, _):
    return lambda *args: gm(*tensors(lambda x: x.as_strided(x.shape, x.stride(), 0), args))


def reuses_output_buffers(gm, _):
    buffers = []

    def run(*args):
        results = gm(*args)
        buffers.extend(results[len(buffers) :])
        return [buffer.copy_(y) for buffer, y in zip(buffers, results, strict=True)]

    return run


def warms_up_on_the_users_tensors(gm, inputs):
    gm(*inputs)
    return gm


def fixes_the_seed(gm, _):
    def run(*args):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return gm(*args)

    return run


def holds_saved_tensors(gm, inputs):
    return aot_autograd(fw_compiler=lambda gm, _: boxed(gm))(gm, inputs)


def is_not_boxed(gm, inputs):
    return aot_autograd(fw_compiler=lambda gm, _: gm.forward)(gm, inputs)


def drops_unused_calls(gm, _):
    gm.graph.eliminate_dead_code(lambda node: node.op != "call_function")
    gm.recompile()
    return gm


def lowers_matmul_precision(gm, _):
    torch.set_float32_matmul_precision("medium")
    return gm


cache = {}


def caches_by_node_names(gm, _):
    return cache.setdefault(tuple(node.name for node in gm.graph.nodes), gm)


def swallows_options(gm, _, **ignored):
    return gm


def refuses(gm, _):
    raise NotImplementedError("no such operator here")


def raises_when_called(gm, _):
    return lambda *args: [][0]


def falls_back_quietly(gm, _):
    logging.getLogger(__name__).debug("Failed to convert the graph")
    return gm


def returns_nothing(gm, inputs):
    return aot_autograd(fw_compiler=lambda gm, _: boxed(lambda *args: [None] * 9))(gm, inputs)


def dies_or_hangs(gm, inputs):
    """By the dtype of its input."""
    print("noise on standard output")
    if inputs[0].dtype == torch.int16:
        ctypes.string_at(0)
    if inputs[0].dtype == torch.int32:
        os._exit(3)
    if inputs[0].dtype == torch.int8:
        time.sleep(600)
    return gm
