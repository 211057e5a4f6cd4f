"""The parts that read torch's text: wrapper code, stacks, module paths and spans."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inductor_trace._common.frames import user_frames
from inductor_trace._format.gaps import Missing, missing_in
from inductor_trace._format.model import Frame, Gap
from inductor_trace._parsing.phases import PhaseClock
from inductor_trace._parsing.stacks import module_path, stack_in
from inductor_trace._recording.inductor.markers import find_sites, marker, strip_markers
from inductor_trace._recording.timing.cpp_ranges import add_cpp_ranges


@pytest.mark.parametrize(
    ("code", "names", "kernel"),
    [
        (
            "stream0 = get_raw_stream(0)\ntriton_poi_0.run(a, 8, stream=stream0)",
            ["triton_poi_0"],
            "triton_poi_0",
        ),
        (
            "w = empty_strided_cuda((8,), (1,))\nw.zero_()\nmulti_kernel_0.run(w)",
            [],
            "multi_kernel_0",
        ),
        (
            "# aten.mm(x) in a comment\nb = torch.ops.aten.sort.stable(a)",
            [],
            "torch.ops.aten.sort.stable",
        ),
        ("buf1 = empty_strided_cuda((8,), (1,))\nbuf1.copy_(buf0, False)", [], "aten.copy_"),
        ("aten.index_put_(buf0, [arg1], buf1, True)", [], "aten.index_put_"),
        (
            "call_triton_poi_0(a, 8L, this->device_idx_, stream, kernels);",
            ["triton_poi_0"],
            "triton_poi_0",
        ),
        (
            "CHECK(aoti_torch_empty_strided(2, a));\nCHECK(aoti_torch_cuda_mm_out(b, c));",
            [],
            "aoti_torch_cuda_mm_out",
        ),
    ],
)
def test_the_call_after_a_marker(code, names, kernel):
    lines, starts, _ = strip_markers(f"first(x)\n    {marker('#', 0)}\n{code}\nreturn (x, )")
    site = find_sites(lines, starts, {0: names})[0]
    assert (site.kernel, site.line) == (kernel, code.count("\n") + 2)


@given(st.lists(st.one_of(st.none(), st.text(st.characters(exclude_characters="\n"))), min_size=1))
def test_stripping_markers_gives_back_the_code(rows):
    rows.append("end")
    code = "\n".join(f"  {marker('//', n)}" if row is None else row for n, row in enumerate(rows))
    lines, starts, removed = strip_markers(code)
    assert lines == [row for row in rows if row is not None]
    assert removed == [n + 1 for n, row in enumerate(rows) if row is None]
    for number, start in starts.items():
        assert lines[start] == next(row for row in rows[number:] if row is not None)


def test_a_range_goes_around_a_whole_statement():
    lines = ["a();", "CHECK(", "  call(x)", ");", "b();"]
    add_cpp_ranges(lines, {3: "name"})
    assert lines[1].endswith("; CHECK(") and "record_function_start" in lines[1]
    assert lines[3].startswith("); aoti_record_function_end")
    assert lines[::2] == ["a();", "  call(x)", "b();"]


@given(st.lists(st.tuples(st.text('ab é,"\\/:', min_size=1), st.integers(1, 10**6))))
def test_frames_survive_any_file_name(places):
    text = "".join(f'  File "{file}", line {line}, in f\n    x = 1\n' for file, line in places)
    assert stack_in(text) == [Frame(file, line, "f") for file, line in places]


def test_the_users_frames():
    mine, module, linear = (
        Frame(file, 1, "f")
        for file in (
            "/home/torch/model.py",
            "/v/torch/nn/modules/module.py",
            "/v/torch/nn/modules/linear.py",
        )
    )
    assert user_frames([mine, module, linear]) == (mine,)
    assert user_frames([module, linear]) == (linear,)


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("L['self'].layers.0.mlp", "self.layers.0.mlp"),
        ("L['self']._modules['layers']._modules['0']", "self.layers.0"),
        ("L['self'].__dict__['_modules']['base_model'].up", "self.base_model.up"),
        ("L['args'][0].model", "args.0.model"),
        ("G['net'].heads[2]", "net.heads.2"),
        ("encoder.layer.3", "encoder.layer.3"),
    ],
)
def test_module_paths(source, path):
    assert module_path(source) == path


@pytest.mark.parametrize(
    ("part", "missing"),
    [
        ("compiles and graph breaks", Missing.EVENTS),
        ("compile rank1-0_0 of forward", Missing.END_OF_COMPILE),
        ("part of the program", Missing.PART_OF_PROGRAM),
        ("the damaged record at job/rank 1.log:17", Missing.RECORD),
        ("3 more damaged records", Missing.MORE_RECORDS),
        ("a graph", Missing.GRAPH),
        ("kernel calls", Missing.CALLS),
        ("kernel calls of 0_0-forward", Missing.CALLS),
        ("2 kernel calls of 0_0-forward", Missing.SOME_CALLS),
        ("kernel times of 0_0-forward", Missing.TIMES),
        ("source lines", None),
    ],
)
def test_the_gaps_that_format_1_stores_are_recognised(part, missing):
    assert missing_in(Gap(part, "any reason")) is missing


NAMES = st.sampled_from(
    ["dynamo", "GraphLowering.run", "compile_file", "mm_template_autotuning", "x"]
)


@given(st.lists(st.tuples(st.booleans(), NAMES)))
def test_phases_add_up_to_the_outermost_span_whatever_is_left_open(events):
    seconds = {}
    clock = PhaseClock(seconds, [])
    clock.begin("compile_fx_aot", 0)
    for now, (begins, name) in enumerate(events, 1):
        (clock.begin if begins else clock.end)(name, now)
    clock.end("compile_fx_aot", len(events) + 1)
    assert (sum(seconds.values()), clock.running) == (len(events) + 1, False)
