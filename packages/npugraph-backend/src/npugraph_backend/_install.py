"""Puts `npugraphify` behind Inductor's `mode="reduce-overhead"` on the NPU, and takes it out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from ._analysis.lengths import Lengths
from ._analysis.piece import Boxed
from ._npugraphify import recorded_function
from ._options import parse_options
from ._report import Kind
from ._torch import inductor, npu
from ._torch.basics import leaves

_replaced: list[Callable[..., Any]] = []


def install(options: Mapping[str, object] | None = None) -> None:
    """Make Inductor record with this package whatever it compiles for the NPU from now on."""
    parse_options(options)
    # torch_npu patches the same name on first use. If that came later, it would undo ours.
    npu.set_up_inductor()
    uninstall()

    def cudagraphify(
        model: Boxed,
        static_input_idxs: Sequence[int] = (),
        *,
        device_index: int,
        is_backward: bool,
        is_inference: bool,
        mutated_input_idxs: Sequence[int] = (),
        placeholders: Sequence[Any] = (),
        **_for_trees: Any,
    ) -> Boxed:
        kind: Kind = "backward" if is_backward else "inference" if is_inference else "forward"
        if kind == "forward":
            # Inductor looks for the manager when a recorded forward has an unrecorded backward.
            npu.trees().get_manager(device_index)
        recorded: list[Boxed] = []

        def run(args: list[Any]) -> Sequence[Any]:
            if not recorded:
                # Inductor counts saved activations as static. Here they are copies, and move.
                static = [
                    i
                    for i in static_input_idxs
                    if not is_backward or isinstance(args[i], nn.Parameter)
                ]
                lengths = _lengths_of(model, placeholders)
                recorded.append(
                    recorded_function(model, static, mutated_input_idxs, kind, options, lengths)
                )
            return recorded[0](args)

        return run

    _replaced.append(inductor.swap_cudagraphify(cudagraphify))


def _lengths_of(compiled: Boxed, placeholders: Sequence[Any]) -> Lengths | None:
    plan = npu.update_plan(compiled)
    if not plan:
        return None
    attention = tuple(call["op"].partition(".")[0] for call in plan)
    planned = leaves(npu.resolve_update_plan(plan, placeholders)) if placeholders else []
    # The plan does not say whether a kernel uses a length too. The names of its users do.
    free = frozenset(
        i
        for i, node in enumerate(placeholders)
        if any(node is length for length in planned)
        and node.users
        and all(user.name.startswith(attention) for user in node.users)
    )
    return Lengths(len(plan), free, partial(npu.resolve_update_plan, plan))


def uninstall() -> None:
    """Undo `install`, for what is compiled from now on."""
    if _replaced:
        inductor.swap_cudagraphify(_replaced.pop())
