import os
import xml.etree.ElementTree as ET

import graphviz
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inductor_trace._common.text import plain
from inductor_trace._format.model import Call, Graph, Node, Step
from inductor_trace._format.places import Places
from inductor_trace._views import diagrams

from .support import cli, line_of, need

SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [element.text for element in ET.fromstring(svg).iter(f"{SVG}text")]


def test_both_diagrams_show_kernels_and_lines(training):
    need("dot")
    folder = training.folder / "graphs" / "0_0-forward"
    place = f"train.py:{line_of(training.script, 'gate')}"
    scheduler = texts((folder / "graph_diagram.svg").read_text())
    assert {"extern: mm", "compute: erf", place, "blocks.1.up"} <= set(scheduler)
    assert any(text.startswith("fused: ") for text in scheduler)
    fx = (folder / "orig_fx_graph_diagram.svg").read_text()
    assert fx.count('class="cluster"') == len(training.trace.graphs[0].calls)
    assert place in texts(fx)


def test_each_kind_of_node_looks_different():
    assert len({tuple(style.items()) for style in diagrams.STYLES.values()}) == 5


@settings(max_examples=60)
@given(
    st.text(st.sampled_from("\\\"<>{}|&;#\n\r\0\x1b '%nlNGé😀\ufffe=a"), min_size=1, max_size=30)
)
@example("<b>x</b>")
@example("a <= b &amp; c\\")
def test_any_text_is_drawn_as_it_is(text):
    need("dot")
    dot = graphviz.Digraph()
    dot.node("a", diagrams.label(text))
    drawn = "".join(filter(None, texts(dot.pipe("svg", encoding="utf-8", quiet=True))))
    assert "".join(drawn.split()) == "".join(plain(text).split())


@given(st.lists(st.integers(1, 90), min_size=1, max_size=150))
@settings(max_examples=15)
def test_parts_hold_every_call_once_and_stay_small(training, sizes):
    names = [[f"n{call}_{n}" for n in range(size)] for call, size in enumerate(sizes)]
    graph = Graph(
        kind="inference",
        calls=tuple(Call(kernel="k", kind="cpp", code_line=1, nodes=tuple(n)) for n in names),
        steps=tuple(
            Step(name="s", kind="compute", call=n, inputs=(n // 2,)) for n in range(len(sizes))
        ),
        nodes=tuple(Node(name, "aten.add") for group in names for name in group),
    )
    places = Places(training.trace, training.folder)
    for make in (diagrams.scheduler_parts, diagrams.fx_parts):
        parts = list(make(graph, places))
        assert [call for part in parts for call in part.calls] == list(range(len(sizes)))
        assert max(part.source.count("label=") for part in parts) <= 75


def test_without_dot_the_sources_are_written_and_it_is_said_once(copy, tmp_path):
    for path in [*copy.glob("graphs/*/*diagram*"), copy / "report.html"]:
        path.unlink()
    result = cli("report", copy, env={"PATH": str(tmp_path / "nothing") + os.pathsep})
    assert (result.returncode, result.stderr.count("not installed")) == (0, 1)
    assert len(list(copy.glob("graphs/*/*.dot"))) >= 4
    assert list(copy.glob("graphs/*/*.svg")) == []
    assert (copy / "report.html").exists()
