"""What spans processes: the disk cache, and two ranks under torchrun."""

import json

import pytest
import torch

CACHED = """
import json, torch, regional_inductor
from torch import nn
from torch._dynamo.utils import counters

def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))

def step(model):
    x = torch.ones(2, 4, requires_grad=True)
    return torch.autograd.grad(model(x).sum(), x)

marked = stack()
for layer in marked:
    regional_inductor.region(layer)
seen = {}
for name, model in [
    ("automatic", regional_inductor.compile(stack())),
    ("marked", torch.compile(marked, backend="regional")),
]:
    counters.clear()
    torch.testing.assert_close(step(model), step(stack()))
    seen[name] = [counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("miss", "hit")]
print(json.dumps(seen))
"""

RANKS = """
import copy, json, pathlib, warnings, torch, regional_inductor
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

warnings.simplefilter("error", regional_inductor.RegionalWarning)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=1e-4)

def fsdp(model):
    for layer in model[1:]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)

def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

seen = {}
for wrap in (ddp, fsdp):
    for order in ("before", "after"):
        torch.manual_seed(0)
        eager = nn.Sequential(nn.Linear(4, 4), *(Layer() for _ in range(4)))
        model = copy.deepcopy(eager)
        if order == "before":
            model = wrap(regional_inductor.compile(model))
        else:
            model = regional_inductor.compile(wrap(model))
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (model, eager)]
        for _ in range(3):
            batch = torch.randn(2, 3, 4)
            model(batch[dist.get_rank()]).square().mean().backward()
            eager(batch).square().mean().backward()
            torch.testing.assert_close(
                [full(p.grad) for p in model.parameters()], [p.grad for p in eager.parameters()]
            )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        groups = regional_inductor.report(model).groups
        seen[f"{wrap.__name__} {order}"] = [[len(g.compiles), g.compiled_calls] for g in groups]
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
"""


def test_a_second_process_loads_every_graph_from_the_cache(python, tmp_path):
    cache = str(tmp_path / "cache")
    first, second = (json.loads(python(CACHED, TORCHINDUCTOR_CACHE_DIR=cache)) for _ in range(2))
    assert sum(first["automatic"]) == sum(first["marked"]) == 2 and first["automatic"] == [2, 0]
    assert second == {"automatic": [0, 2], "marked": [0, 2]}


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_ddp_and_fsdp2_on_two_ranks_match_one_eager_process(python, tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    python(RANKS, *launcher, "--nproc-per-node=2")
    for rank in (0, 1):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == {
            f"{wrap} {order}": [[1, 12]]
            for wrap in ("ddp", "fsdp")
            for order in ("before", "after")
        }
