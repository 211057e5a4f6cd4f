"""Plain Python for the operators whose bodies hold regions.

torch's own operators trace their bodies again for autograd, which compiled code cannot undergo.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from .._torch import graphs


class Cond(nn.Module):
    def __init__(self, if_true: fx.GraphModule, if_false: fx.GraphModule) -> None:
        super().__init__()
        self.if_true, self.if_false = if_true, if_false

    def forward(self, predicate: Any, operands: Sequence[Any]) -> Any:
        return (self.if_true if predicate else self.if_false)(*operands)


class WhileLoop(nn.Module):
    def __init__(self, condition: fx.GraphModule, body: fx.GraphModule) -> None:
        super().__init__()
        self.condition, self.body = condition, body

    def forward(self, carried: Sequence[Any], constants: Sequence[Any]) -> Any:
        while self.condition(*carried, *constants):
            carried = self.body(*carried, *constants)
        return tuple(carried)


class Checkpoint(nn.Module):
    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, *inputs: Any, preserve_rng_state: bool = True, **_: Any) -> Any:
        return checkpoint(
            self.body,
            *inputs,
            use_reentrant=False,
            preserve_rng_state=preserve_rng_state,
            context_fn=graphs.checkpoint_context(self.body) or noop_context_fn,
        )


class Invoke(nn.Module):
    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, _identifier: str | None, *inputs: Any) -> Any:
        return self.body(*inputs)


# Each is built from the operator's subgraphs, and called with its other arguments.
REPLACEMENTS: dict[str | None, type[nn.Module]] = {
    "cond": Cond,
    "while_loop": WhileLoop,
    "tag_activation_checkpoint": Checkpoint,
    "invoke_subgraph": Invoke,
}
# These only call their subgraphs, so they can stay.
TRANSPARENT = ("autograd_function_apply", "auto_functionalized_v2")
