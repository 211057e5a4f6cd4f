"""Operators of torch_npu's that the driver knows, with its names and simple arithmetic.

`_npu_paged_attention` has its whole schema. The others have the arguments that matter to a capture.
"""

import torch

from . import kernels, npu

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("npu", "atb")}


def _define(namespace, schema, before=None, updatable=False):
    def register(body):
        library = _libraries[namespace]
        name = library.define(schema)
        op = getattr(getattr(torch.ops, namespace), name).default

        def kernel(*args, **kwargs):
            if before:
                before(*args, **kwargs)
            return kernels.run(op, *args, **kwargs)

        def shape(first, *args, **kwargs):
            return torch.empty_like(first) if op._schema.returns else None

        library.impl(name, kernels.untraced(kernel), "PrivateUse1")
        torch.library.register_fake(op, shape, lib=library)
        kernels.bodies[op] = body
        if updatable:
            kernels.updatable.add(op)
        return op

    return register


def _refuse_aclop(x):
    npu.refuse_in_capture("Cannot run aclop operators during NPU graph capture.")


def _need_lengths_on_host(x, input_layout, actual_seq_qlen):
    if not actual_seq_qlen.is_cpu:
        raise RuntimeError("actual_seq_qlen must be a CPU tensor")


@_define("npu", "legacy(Tensor x) -> Tensor", _refuse_aclop)
def legacy(x):
    return x + 1


@_define(
    "npu",
    "npu_fused_infer_attention_score(Tensor query, *, SymInt[] actual_seq_lengths_kv) -> Tensor",
    updatable=True,
)
def infer_attention(query, actual_seq_lengths_kv):
    return query * sum(actual_seq_lengths_kv)


@_define(
    "atb",
    "_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, "
    "int num_heads, float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out, *, "
    "Tensor? workspace=None) -> ()",
    updatable=True,
)
def paged_attention(query, key_cache, context_lens, out, **_):
    out.copy_(query * context_lens.sum() + key_cache)


_V3 = "(Tensor x, str input_layout, Tensor actual_seq_qlen) -> Tensor"


@_define("npu", f"npu_fusion_attention_v3{_V3}", _need_lengths_on_host, updatable=True)
def attention_v3(x, input_layout, actual_seq_qlen):
    return x * actual_seq_qlen.sum()


@_define("npu", f"npu_fusion_attention_grad_v3{_V3}", _need_lengths_on_host, updatable=True)
def attention_gradient_v3(x, input_layout, actual_seq_qlen):
    return x * actual_seq_qlen.sum()


torch.library.register_autograd(
    attention_v3,
    lambda ctx, dy: (attention_gradient_v3(dy, "TND", *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[2]),
    lib=_libraries["npu"],
)
