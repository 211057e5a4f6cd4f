"""Two ranks that train alike under DDP. With an argument, they then part in several ways."""

import sys

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives


class Model(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight


dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(Model(16, 16, bias=False))
torch.compile(model)(torch.ones(4, 16)).sum().backward()

if sys.argv[1:]:
    # In a group of its own, a rank can use any order without hanging this test.
    alone, _ = dist.new_subgroups(1)

    def exchange(x):
        if rank == 0:
            x = collectives.all_reduce(x, "sum", alone)  # @reduce
        return collectives.all_gather_tensor(x, 0, alone)  # @gather

    torch.compile(exchange, fullgraph=True)(torch.ones(4))
    negate = torch.compile(lambda x: -x, backend="eager")
    for size in range(2, 3 + rank):
        negate(torch.ones(size))  # @sizes
dist.barrier()
dist.destroy_process_group()
