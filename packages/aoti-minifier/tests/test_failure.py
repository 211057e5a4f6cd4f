import pytest

from aoti_minifier._case.failure import Report, from_death, from_report, signature


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("‘buf1’ was not declared", "‘buf59’ was not declared"),  # noqa: RUF001
        ("bad in_ptr0 in cpp_fused_relu_0", "bad in_out_ptr3 in cpp_fused_add_relu_17"),
        ("at /tmp/a1/x.cpp:12:3", "at /var/b/c/y.cpp:900:41"),
        ("size [4, 16, 3] at 0x7f00", "size [2] at 0x55aa"),
        ("shapes 4x16 and 8x2", "shapes 2x2 and 3x2"),
        ("no lowering for %relu_3 (s77)", "no lowering for %relu (s0)"),
        ("mm_out(buf9, w) API call failed at a", "mm_out(buf0, f(x, 2)) API call failed at b"),
    ],
)
def test_what_changes_as_a_graph_shrinks_is_ignored(one, other):
    assert signature(one) == signature(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("cannot convert int64", "cannot convert int32"),
        ("no match for operator|", "no match for operator&"),
        ("mm_out(a) API call failed at a", "bmm_out(a) API call failed at a"),
    ],
)
def test_different_errors_stay_different(one, other):
    assert signature(one) != signature(other)


def test_the_printed_error_replaces_one_that_says_nothing():
    report = Report("runtime", "run", "run_func_(x) API call failed at y")
    assert from_report(report, "Error: index out of bounds\n").message == "index out of bounds"


def test_two_aborts_are_told_apart_by_their_messages():
    one, other = (from_death("SIGABRT", "run", f"  what():  {text}\n") for text in ("a", "b"))
    assert one.message == "SIGABRT: a"
    assert not one.same_as(other)
