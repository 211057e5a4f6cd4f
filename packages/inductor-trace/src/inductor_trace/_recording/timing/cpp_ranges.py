"""Put profiler ranges around the kernel calls of a C++ wrapper."""

from __future__ import annotations

from collections.abc import Mapping

RANGE_PREFIX = "inductor_trace:"


def add_cpp_ranges(lines: list[str], ranges: Mapping[int, str]) -> None:
    """Put a profiler range of the given name around the C++ statement on each given line.

    No line is added, so line numbers stay right.
    """
    for line, name in ranges.items():
        first = last = line - 1
        while lines[first - 1].rstrip().endswith(("(", ",", "=")):
            first -= 1
        while not lines[last].split("//")[0].rstrip().endswith(";"):
            last += 1
        handle = f"trace_range_{line}"
        code = lines[first].lstrip()
        lines[first] = (
            f"{lines[first].removesuffix(code)}AtenRecordFunctionHandle {handle}; "
            f'aoti_record_function_start("{name}", nullptr, nullptr, 0, &{handle}); {code}'
        )
        lines[last] = f"{lines[last].split('//')[0]} aoti_record_function_end({handle});"
