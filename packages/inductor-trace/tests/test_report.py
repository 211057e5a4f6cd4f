"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from .support import cli, line_of, need

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = need("chromium", "chromium-browser", "google-chrome")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=quiet)
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a copy of a report alone in a folder. No error and no other request may follow."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 720})
    page = context.new_page()
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def run(folder):
        shutil.copy(folder / "report.html", tmp_path / "alone.html")
        page.goto((tmp_path / "alone.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    run.problems = problems
    yield run
    assert page.evaluate("window.hacked") is None
    context.close()
    assert problems == []
    assert {url.partition("#")[0] for url in requests if not url.startswith("data:")} == {
        (tmp_path / "alone.html").as_uri()
    }


@pytest.fixture
def page(open_report, training):
    return open_report(training.folder)


def main(page, pane):
    return page.locator(f"#pane-{pane} .row.main").first


def test_the_summary_leads_to_the_line(page):
    expect(page.locator(".card", has_text="Not fused")).to_contain_text("call into a library")
    page.locator(".finding", has_text="of kernel time").locator("a").first.click()
    expect(main(page, "code")).to_contain_text("(")
    page.go_back()
    expect(page.locator("#view-summary")).to_be_visible()


def test_kernels_sort_and_filter(page, training):
    page.click("nav >> text=Kernels")
    page.get_by_role("button", name="Call", exact=True).click()
    first = page.locator("#view-kernels tbody tr td:first-child")
    count = sum(len(graph.calls) for graph in training.trace.graphs)
    page.click("th >> text='#'")
    expect(first).to_have_text([str(n) for n in range(count, 0, -1)])
    page.click("th >> text='#'")
    expect(first).to_have_text([str(n) for n in range(1, count + 1)])
    page.get_by_label("Filter").fill("blocks.0.UP")
    expect(first).to_have_count(2)
    page.get_by_label("Filter").fill("backward  blocks.0.up ")
    expect(first).to_have_count(1)
    page.get_by_label("Filter").fill("no such")
    expect(page.locator("#view-kernels")).to_contain_text("No row has")
    page.get_by_label("Filter").fill("")
    for grouping, cell in [
        ("Line", "self.up(x)"),
        ("Module", "blocks.1.down"),
        ("Kernel", "kernels.mm"),
    ]:
        page.get_by_role("button", name=grouping, exact=True).click()
        expect(page.locator("#view-kernels tbody")).to_contain_text(cell)


def test_a_click_in_any_pane_highlights_the_other_two(page, training):
    page.click("nav >> text=Source")
    page.get_by_label("Graph", exact=True).select_option("0")
    page.click(f"#pane-source [data-line='{line_of(training.script, 'gate')}'] .gutter")
    expect(main(page, "graph")).to_contain_text("aten.erf(")
    expect(main(page, "code")).to_contain_text("cpp_fused_erf")
    expect(page.locator("#calls")).to_contain_text("4 calls selected")

    page.locator("#pane-graph .row.live", has_text="aten.tanh(").first.locator(".gutter").click()
    expect(main(page, "source")).to_contain_text("narrow.tanh()")
    expect(page.locator("#call")).to_contain_text("tanh")

    page.locator("#pane-code .row.live", has_text="extern_kernels.mm").first.locator(
        ".gutter"
    ).click()
    expect(main(page, "graph")).to_contain_text("aten.mm(")
    expect(main(page, "source")).to_contain_text("self.")
    expect(page.locator("#selection")).to_contain_text("call into a library")


def test_a_line_leads_to_its_backward(page):
    page.get_by_label("Search").fill("wide.erf")
    page.locator("#results a").first.click()
    page.locator("#calls tr", has_text="backward").first.click()
    expect(page.get_by_label("Graph", exact=True)).to_have_value("1")
    expect(page.locator("#pane-graph .row.main", has_text="aten.exp(")).to_be_visible()


def test_search_finds_kernels_modules_and_generated_code(page):
    search, results = page.get_by_label("Search"), page.locator("#results")
    search.fill("no such thing (")
    expect(results).to_contain_text("Nothing matches")
    search.fill("blocks.1.down")
    expect(results).to_contain_text("Modules")
    search.fill("fused_erf")
    expect(results).to_contain_text("Kernels")
    search.fill("args.clear")
    expect(results).to_contain_text("Generated code")
    search.press("Enter")
    expect(main(page, "code")).to_contain_text("args.clear()")


def shown(page):
    """All that the page shows, once it is drawn."""
    page.wait_for_selector("body[aria-busy=false]")
    marked = page.locator("main > :visible :is(.row.main, .chosen, .current, [aria-pressed=true])")
    parts = page.locator("main > :visible :is(#selection, #drawing, table, option:checked)")
    return marked.all_text_contents(), parts.all_text_contents()


def test_the_address_holds_all_that_is_shown(page):
    need("dot")
    steps = [
        lambda: page.click("nav >> text=Kernels"),
        lambda: page.get_by_role("button", name="Line", exact=True).click(),
        lambda: page.click("th:visible >> text='Code'"),
        lambda: page.locator("tr.opens:visible", has_text="wide.erf").click(),
        lambda: page.locator("#calls tr", has_text="backward").first.click(),
        lambda: page.click("nav >> text=Diagrams"),
        lambda: page.click("text=FX graph by kernel"),
        lambda: page.locator("#drawing text", has_text="aten.exp").first.click(),
    ]
    seen = []
    for step in steps:
        step()
        seen.append((page.url, shown(page)))
    assert len({url for url, _ in seen}) == len(steps)
    for url, expected in reversed(seen):
        page.wait_for_url(lambda now, url=url: now == url)
        page.evaluate("() => new Promise(requestAnimationFrame)")
        assert shown(page) == expected
        page.reload()
        assert shown(page) == expected
        page.go_back()


def test_any_address_shows_something(page):
    kinds = "call", "kernel", "module", "line", "graph", "pair", "node", "code", "step", "valueOf"
    words = "", "0", "1:99999", "0:constructor", "-1:x:y", "99999:0"
    for view in ("explore", "diagrams"):
        for select in (f"{kind}:{word}" for kind in kinds for word in words):
            address = f"#{view}?select={select}&call=1e9&file=9&part=-1&zoom=x&diagram=toString"
            page.evaluate("address => (history.replaceState(0, '', address), render())", address)
            expect(page.locator(f"#view-{view} .card").first).to_be_visible()


def test_by_keyboard_alone(page):
    need("dot")
    press = page.keyboard.press
    press("/")
    page.keyboard.type("aten.")
    expect(page.locator("#results h3").last).to_contain_text("backward")
    for _ in range(9):
        press("ArrowDown")
    expect(page.locator(":focus")).to_contain_text("more")
    press("Enter")
    line = page.locator(":focus").inner_text()
    press("Enter")
    expect(main(page, "graph")).to_contain_text(line)

    page.get_by_label("Lines: Source").focus()
    before = main(page, "source").inner_text()
    press("ArrowDown")
    press("Enter")
    expect(main(page, "source")).not_to_have_text(before)

    page.locator("#calls .current").focus()
    press("ArrowDown")
    press("Enter")
    expect(page.locator("#calls .current")).to_be_focused()

    page.get_by_role("link", name="Diagrams").press("Enter")
    centre = "e => (e.scrollTop + e.clientHeight / 2) / e.scrollHeight"
    shown(page)
    page.locator("#drawing").evaluate("e => (e.scrollTop = e.scrollHeight / 3)")
    place = page.locator("#drawing").evaluate(centre)
    page.get_by_label("Zoom in").press("Enter")
    shown(page)
    expect(page.get_by_label("Zoom in")).to_be_focused()
    assert page.locator("#drawing").evaluate(centre) == pytest.approx(place, abs=0.01)
    press("Tab")
    expect(
        page.locator("#drawing .chosen:focus polygon, #drawing .chosen:focus path").first
    ).to_have_css("stroke-width", "3px")
    press("ArrowUp")
    press("Enter")
    expect(page.locator("#view-explore")).to_be_focused()


@pytest.mark.parametrize("diagram", ["graph_diagram", "orig_fx_graph_diagram"])
def test_each_node_of_a_diagram_leads_to_the_line_that_it_names(page, diagram):
    need("dot")
    pairs = page.evaluate(
        """async (diagram) => {
          const pairs = [];
          for (let index = 0; ; index++) {
            await go({ view: "diagrams", diagram, select: "graph:1", part: 0 });
            const node = document.querySelectorAll('#drawing .node[id^="call-"]')[index];
            if (!node) return pairs;
            node.dispatchEvent(new MouseEvent("click", { bubbles: true }));
            await render();
            const marked = document.querySelector("#pane-source .row.main");
            pairs.push([node.textContent.match(/train.py:(\\d+)/)[1], marked.dataset.line]);
          }
        }""",
        diagram,
    )
    assert len({named for named, _ in pairs}) > 3
    assert [marked for _, marked in pairs] == [named for named, _ in pairs]


def test_the_roofline_has_each_call_and_leads_to_it(page, training):
    calls = [call for graph in training.trace.graphs for call in graph.calls if call.flops]
    expect(page.locator("#roofline circle")).to_have_count(len(calls))
    expect(page.locator(".stacked").first).to_contain_text("%")
    page.locator("#roofline circle").first.press("Enter")
    expect(page.locator("#call h2").first).to_contain_text(
        max(calls, key=lambda c: c.total_us).kernel
    )


def test_the_peak_of_memory_leads_to_its_line(open_report, traced):
    import torch

    def train():
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            loss = model(torch.ones(8, 64)).sum()
            torch.ones(1_000_000)
            loss.backward()
            optimizer.step()

    traced(train, memory=True)
    page = open_report(traced.folder)
    page.click(".peak a")
    expect(main(page, "source")).to_contain_text("torch.ones(1_000_000)")


def test_source_text_stays_text(page):
    page.click("nav >> text=Source")
    expect(page.locator("#pane-source")).to_contain_text(
        '</script><img src=x onerror="window.hacked=1">'
    )
    expect(page.locator("img")).to_have_count(0)


def test_diagrams_open_their_kernels(page):
    need("dot")
    page.click("nav >> text=Diagrams")
    # It opens on the slowest kernel, which may be in either graph.
    page.locator("#view-diagrams").get_by_label("Graph", exact=True).select_option("0")
    expect(page.locator("#drawing svg")).to_contain_text("compute: erf")
    page.click("text=FX graph by kernel")
    page.locator("#drawing text", has_text="aten.erf").first.click()
    expect(main(page, "source")).to_contain_text("wide.erf()")


def test_a_tampered_diagram_and_missing_files_do_no_harm(open_report, copy):
    evil = '<svg xmlns="http://www.w3.org/2000/svg" onload="window.hacked=1"><script>window.hacked=1</script><text>odd</text></svg>'  # noqa: E501
    (copy / "graphs/0_0-forward/graph_diagram.svg").write_text(evil)
    shutil.rmtree(copy / "sources")
    for path in copy.glob("graphs/*/*.py"):
        path.unlink()
    cli("report", copy)
    page = open_report(copy)
    page.click("nav >> text=Diagrams")
    page.locator("#view-diagrams").get_by_label("Graph", exact=True).select_option("0")
    expect(page.locator("#drawing svg")).to_have_text("odd")
    page.click("nav >> text=Source")
    expect(page.locator(".listing p:visible", has_text="not in the trace")).to_have_count(3)
    # The browser reports that it has blocked the script.
    open_report.problems[:] = [p for p in open_report.problems if "Security Policy" not in str(p)]


def test_a_trace_with_only_a_graph_break(open_report, traced):
    import torch

    def f(x):
        print(end="")
        return x + 1

    traced(lambda: torch.compile(f, backend="eager")(torch.ones(1)))
    page = open_report(traced.folder)
    expect(page.locator("#view-summary")).to_contain_text("No graph reached Inductor")
    for view in ("Kernels", "Source", "Diagrams", "Summary"):
        page.click(f"nav >> text={view}")
    page.locator(".finding a").click()
    expect(main(page, "source")).to_contain_text('print(end="")')
    expect(page.locator("#selection")).to_contain_text("Move it out of the function")
    page.click("nav >> text=Diagrams")
    expect(page.locator("#drawing")).to_contain_text("nothing to draw")
    page.get_by_label("Search").fill("builtin operator")
    expect(page.locator("#results")).to_contain_text("Breaks, recompiles and failures (1)")


def test_a_failure_shows_its_traceback_and_what_to_do(open_report, traced):
    import torch

    def backend(gm, inputs):
        raise ValueError("no way")

    with pytest.raises(Exception, match="no way"):
        traced(lambda: torch.compile(lambda x: -x, backend=backend)(torch.ones(1)))
    page = open_report(traced.folder)
    page.locator(".finding a").click()
    expect(main(page, "source")).to_contain_text('raise ValueError("no way")')
    expect(page.locator("#selection")).to_contain_text("aoti-minifier diagnose")
    page.click("#selection >> text=Traceback")
    expect(page.locator("#selection pre")).to_contain_text("in backend")


def test_an_imported_log_has_the_same_views(open_report, training, tmp_path):
    cli("import", training.log, "-o", tmp_path / "imported")
    page = open_report(tmp_path / "imported")
    expect(page.locator("#view-summary")).to_contain_text("by number of calls")
    page.locator("#view-summary tr.opens", has_text="wide.erf()").click()
    expect(main(page, "source")).to_contain_text("wide.erf()")
    expect(page.locator("#selection")).to_contain_text("not recorded in a log")
    expect(page.locator("#selection")).not_to_contain_text("0 B")
    expect(page.locator("#view-explore .tag")).to_have_text(["unknown"])
    page.click("nav >> text=Diagrams")
    expect(page.locator("#drawing svg")).to_contain_text("cpp_fused")


def test_each_form_of_a_kernels_definition_is_found(page):
    code = [
        *("cpp_a_0 = async_compile.cpp_pybinding([], r'''", 'extern "C" void kernel()', "''')"),
        *('extern "C" void cpp_b_1(float* x);', 'extern "C" void cpp_b_1(float* x)', "{", "}"),
        *("@triton.jit", "def triton_c_2(x):", "    pass", "def triton_d_3(x):", "    pass"),
        *("def call(args):", "    triton_c_2.run(x)"),
    ]
    assert page.evaluate("code => Object.fromEntries(kernelLines(code))", code) == {
        "cpp_a_0": [1, 2, 3],
        "cpp_b_1": [5, 6, 7],
        "triton_c_2": [9, 10],
        "triton_d_3": [11, 12],
    }
