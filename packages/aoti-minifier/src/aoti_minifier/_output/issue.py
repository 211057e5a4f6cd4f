"""The text of `issue.md`, a bug report to paste."""

from __future__ import annotations

import re

from .._case.case import Case
from .._case.formats import Result
from .._case.script import DATA, program_source
from .._common.text import counted
from .summary import needs_lines

DETAIL_LINES = 40


def bug_report(case: Case, result: Result) -> str:
    failure = result.failure
    assert failure is not None
    compiler = "AOTInductor" if case.setup.target == "aoti" else "Inductor"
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
    if case.setup.target == "aoti":
        lines = [
            "path = torch._inductor.aoti_compile_and_package(export(), inductor_configs=SETTINGS)",
            "compiled = torch._inductor.aoti_load_package(path)",
        ]
    else:
        dynamic = case.graph and any(t.symbols for t in case.graph.inputs().values())
        options = "options=SETTINGS" + ", dynamic=True" * bool(dynamic)
        lines = [f"compiled = torch.compile(export().module(), {options})"]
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
