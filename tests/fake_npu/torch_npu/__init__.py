"""A fake NPU: a real device type of torch's (PrivateUse1), with its memory on the host.

With `tests/fake_npu` on PYTHONPATH, `import torch` loads it as it would load torch_npu, in child
processes too. It keeps the rules of graph capture that CUDA and the NPU share:

- Nothing runs during a capture, and a replay uses the addresses that the capture saw.
- A graph keeps no memory alive but its pool's. A later capture reuses what is free in the pool.
- A capture needs a side stream. A host sync, a copy to or from the host and an aclop operator
  spoil it, and its end raises.
- Attention lengths are frozen unless the dispatch mode saw the call, which then needs an update.

It starts at its first use, and is then lost to forked children. Kernels run at once, so it cannot
show a race between streams. Inductor and the profiler do not know it.
"""

import torch
from torch.utils import backend_registration

from . import npu

__version__ = "0+fake"
is_fake = True

backend_registration._setup_privateuseone_for_python_backend("npu", npu)

from . import kernels, memory, operators, private  # noqa: E402, F401

_C = private.C
get_npu_format = memory.format_of
# What transformers imports wherever there is an NPU.
npu_fusion_attention = npu_rotary_mul = None


def _current_stream(index, plain=torch._C._accelerator_getStream):
    npu._lazy_init()
    return plain(index)


# What a device in C++ does for `torch.accelerator`.
torch._C._accelerator_getStream = _current_stream
torch._C._accelerator_synchronizeDevice = npu.synchronize


def load():
    assert torch.npu is npu
