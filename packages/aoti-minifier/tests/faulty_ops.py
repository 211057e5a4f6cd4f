"""Custom operators that work in eager and misbehave when a compiled package calls them."""

import os
import signal
import time
import traceback
from pathlib import Path

import torch


def in_a_package():
    return any("pt2_archive" in frame.filename for frame in traceback.extract_stack())


def turn():
    """How often this was called before, by any process."""
    with Path(os.environ["FAULTY_OPS_COUNTER"]).open("a") as counter:
        counter.write(".")
        return counter.tell() - 1


@torch.library.custom_op("faulty::misbehave", mutates_args=())
def misbehave(x: torch.Tensor, how: str) -> torch.Tensor:
    if how == "always":
        raise ValueError("broken in eager")
    if in_a_package() and not os.environ.get("FAULTY_OPS_FIXED"):
        if how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "hang":
            time.sleep(600)
        elif how == "hog":
            hoard = torch.ones(2**28)
            time.sleep(600 * hoard[0].item())
        elif how == "marked" and (x == 1234.5).any() and not x.is_contiguous():
            return x.contiguous() + 1
        elif (how == "sometimes" and turn() % 3 != 1) or (how == "once" and turn() == 0):
            raise RuntimeError("bad luck")
    return x.clone(memory_format=torch.contiguous_format)


misbehave.register_fake(lambda x, how: x.new_empty(x.shape))


class Model(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        return misbehave(x.t(), self.how).cos()
