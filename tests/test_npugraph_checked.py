"""One package of the toolkit judged by another."""

import aot_utils

# Each has a part that no recording can hold, which the backend reports and runs unrecorded.
PARTLY_RECORDED = {
    "dtypes.complex64",
    "dynamic.sizes_from_data",
    "non_tensors.item",
    "special.cond",
    "special.order_of_effects",
}


def test_npugraph_passes_the_checker():
    # The first check may have to wait for the one-off build of the C++ loop.
    report = aot_utils.check_backend("npugraph", timeout=600)
    assert report.ok, report
    others = {check.name: check.result for check in report.checks if check.result != "pass"}
    assert others == dict.fromkeys(PARTLY_RECORDED, "fell_back"), report
