# compile failure (kernel): ‘compile’ was not declared in this scope
# Exits with 0 once the fault is fixed, and not before.
import sys
from pathlib import Path

import torch


class Repro(torch.nn.Module):
    def forward(self, linear_5):
        # cases.py:109: x = activation(layer(x))
        relu = torch.relu(linear_5)
        return relu


def inputs():
    linear_5 = torch.randn([2, 2])
    return (linear_5,)


def export():
    torch.manual_seed(0)
    return torch.export.export(Repro(), inputs())


SETTINGS = {
    "cpp.inject_relu_bug_TESTING_ONLY": "compile_error",
}


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent))
    import repro_harness

    sys.exit(repro_harness.main(export, SETTINGS))
