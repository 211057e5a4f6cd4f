"""What is known of each program in this folder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Bug:
    name: str  # of the script, without ".py"
    silent: bool  # the script exits with code 0
    # The earliest stage that differs from eager: "dynamo", "export", "aot_autograd",
    # "decomposition", "inductor" or "aoti".
    first_shows_in: str


BUGS = (
    Bug("aoti_second_size", True, "aoti"),
    Bug("attention_permuted_key", True, "inductor"),
    Bug("autocast_off_in_backward", True, "aot_autograd"),
    Bug("avg_pool_ceil_gradient", True, "inductor"),
    Bug("clone_then_scale_input", True, "aot_autograd"),
    Bug("closure_append_dropped", True, "dynamo"),
    Bug("copy_after_source_update", True, "inductor"),
    Bug("cumsum_drops_dtype", False, "inductor"),
    Bug("dynamic_pool_output", False, "inductor"),
    Bug("eval_dropout_loses_write", True, "aot_autograd"),
    Bug("export_masked_attention", False, "aoti"),
    Bug("func_grad_custom_backward", True, "dynamo"),
    Bug("half_sum_to_bool", False, "inductor"),
    Bug("index_put_reads_own_output", True, "inductor"),
    # "aot_eager" is right; backend="eager" raises in the backward, for an unrelated reason.
    Bug("nested_region_gradient", True, "inductor"),
    Bug("padded_trunc_divide", False, "inductor"),
    Bug("relative_bias_gradient_threads", True, "inductor"),
    Bug("shadowed_submodule", True, "dynamo"),
    Bug("while_loop_inverse", False, "decomposition"),
    Bug("while_loop_stale_counter", True, "inductor"),
)
