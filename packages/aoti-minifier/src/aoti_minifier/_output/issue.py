"""The text of `issue.md`, a bug report to paste."""

from __future__ import annotations

import re

from .._case.case import Case
from .._case.formats import Result
from .._case.script import DATA, program_source, target_source
from .._common.text import counted
from .summary import needs_lines

DETAIL_LINES = 40
_COMPILERS = {"aoti": "AOTInductor", "inductor": "Inductor"}
_STEP = """

def step(model):
    given = export().example_inputs[0]
    sources = [x for x in (*given, *model.parameters()) if x.requires_grad]
    edges = [torch.autograd.graph.get_gradient_edge(x) for x in sources]
    outputs = torch.utils._pytree.tree_leaves(model(*given))
    roots = [x for x in outputs if x.requires_grad]
    seeds = [torch.arange(x.numel()).sin().view(x.shape).to(x) for x in roots]
    with torch.autocast(outputs[0].device.type, enabled=False):
        return outputs, given, torch.autograd.grad(roots, edges, seeds, allow_unused=True)

"""


def bug_report(case: Case, result: Result) -> str:
    failure = result.failure
    assert failure is not None
    compiler = _COMPILERS.get(case.setup.target, case.setup.target)
    ops = ", ".join(f"`{op}`" for op in list(dict.fromkeys(result.ops))[:6])
    details = [line[:300] for line in failure.details.strip().splitlines()]
    errors = [i for i, line in enumerate(details) if "error: " in line]
    start = max(errors[0] - 2, 0) if errors else max(len(details) - DETAIL_LINES, 0)
    logs = "\n".join(details[start : start + DETAIL_LINES])
    facts = [
        f"Reduced from {result.original_ops} to {counted(len(result.ops), 'operator')}.",
        *needs_lines(result),
        *["The failure is flaky; run it several times."] * result.intermittent,
        *[f"Attach the `{DATA}` folder, which the script reads."] * bool(case.files()),
    ]
    sections = [
        f"# {compiler}: {failure.kind} failure with {ops}",
        "### Describe the bug",
        f"The program below runs in eager mode. With {compiler}, in the {failure.stage} stage:",
        _fenced(failure.message),
        _fenced(program_source(case, _ending(case, failure.kind == "accuracy")), "python"),
        "\n".join(f"- {fact}" for fact in facts),
        *(["### Error logs", _fenced(logs)] if logs not in ("", failure.message) else []),
        "### Versions",
        _fenced("\n".join(f"{name}: {value}" for name, value in result.versions.items())),
    ]
    return "\n\n".join(sections) + "\n"


def _ending(case: Case, compares: bool) -> str:
    """A check that needs no harness, so that the report's script stands alone."""
    setup = case.setup
    if setup.target == "aoti":
        lines = [
            "path = torch._inductor.aoti_compile_and_package(export(), inductor_configs=SETTINGS)",
            "compiled = torch._inductor.aoti_load_package(path)",
        ]
    else:
        dynamic = case.graph and any(t.symbols for t in case.graph.inputs().values())
        options = f"backend={target_source(setup)}" + ", dynamic=True" * bool(dynamic)
        model = "Repro()" if case.graph else "export().module()"
        lines = ["torch._inductor.config.patch(SETTINGS).__enter__()"] * bool(setup.settings)
        lines += ["torch.manual_seed(0)", f"compiled = torch.compile({model}, {options})"]
        lines += ["torch.set_grad_enabled(False)"] * (not setup.backward)
    if setup.backward:
        last = "torch.testing.assert_close(step(compiled), step(export().module()))"
        return "\n".join([*lines, _STEP, last if compares else "step(compiled)"])
    if not compares:
        return "\n".join([*lines, "compiled(*export().example_inputs[0])"])
    return "\n".join(
        [
            *lines,
            "eager = export()",
            "ours, theirs = export().example_inputs[0], eager.example_inputs[0]",
            "for _ in range(2):  # a second call shows buffers that were updated wrongly",
            "    actual, expected = compiled(*ours), eager.module()(*theirs)",
            "    torch.testing.assert_close((actual, ours), (expected, theirs))",
        ]
    )


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
