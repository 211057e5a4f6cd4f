"""Takes out of a tape what need not be done at each replay."""

from __future__ import annotations

from ..._analysis.operators import is_random
from ..._torch.basics import leaves
from .tape import Buffer, Call, Tape, buffers_in, map_views

# A larger constant would cost more memory, for as long as the recording lives, than it saves time.
_MOST_CONSTANT_BYTES = 1 << 20


def _is_pure(call: Call) -> bool:
    ours = call.op.namespace == "aten"
    return ours and any(call.results) and not call.written and not is_random(call.op)


def drop_unused(tape: Tape) -> None:
    needed, kept = tape.escaping(), []
    for call in reversed(tape.calls):
        if not _is_pure(call) or needed.intersection(buffers_in(call.results)):
            needed.update(call.buffers)
            kept.append(call)
    tape.calls = kept[::-1]


def fold_constants(tape: Tape) -> None:
    """Compute masks, positions and the like now. Parameters may change, so they never count."""
    changing = tape.escaping().union(*(call.written for call in tape.calls))

    def can_hold(index: int) -> bool:
        nbytes = tape.buffers[index].nbytes
        return index not in changing and nbytes is not None and nbytes <= _MOST_CONSTANT_BYTES

    kept = []
    for call in tape.calls:
        if not (
            _is_pure(call)
            and all(tape.buffers[index].kind == "constant" for index in buffers_in(call.named))
            and all(map(can_hold, buffers_in(call.results)))
        ):
            kept.append(call)
            continue
        named = map_views(lambda view: view.tensor(tape.buffers[view.buffer].tensor), call.named)  # type: ignore[arg-type]
        args, kwargs = call.split(named)
        for view, tensor in zip(call.results, leaves(call.op(*args, **kwargs)), strict=True):
            if view is not None:
                tape.buffers[view.buffer] = Buffer("constant", tensor=tensor)
    tape.calls = kept
