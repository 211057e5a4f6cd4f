// Switching views, search, and start-up.

const VIEWS = { summary, kernels, explore, diagrams };
const MATCHES = 8;
let shownView;

function showView(name) {
  if (name === shownView) return;
  shownView = name;
  if (location.hash !== `#${name}` && (location.hash || name !== "summary")) location.hash = name;
  for (const view of Object.keys(VIEWS)) {
    document.getElementById(`view-${view}`).hidden = view !== name;
    document.querySelector(`nav a[href="#${view}"]`).ariaCurrent = String(view === name);
  }
  VIEWS[name].show();
}

function followAddress() {
  const name = location.hash.slice(1);
  showView(Object.hasOwn(VIEWS, name) ? name : "summary");
}

// Groups of [text, what a click does]. Generated text is searched in the graph last shown.
async function matches(query) {
  const has = (text) => text.toLowerCase().includes(query);
  const lines = (texts, found) => (texts ?? []).flatMap((text, index) => (has(text) ? [found(index + 1, text.trim())] : []));
  const sources = trace.files.flatMap((file, index) =>
    (file.lines ?? []).flatMap((text, before) => {
      const name = placeName(index, before + 1);
      const live = trace.callsAtLine.has(`${index}:${before + 1}`);
      return has(text) || (live && has(name)) || name.toLowerCase() === query
        ? [[`${name}  ${text.trim()}`, () => explore.selectLine(index, before + 1), live]] : [];
    })).sort((a, b) => b[2] - a[2]);
  const rows = (all) => all.filter((row) => has(row.key)).map((row) => [`${row.key}  (${cost(row.cost)})`, () => explore.selectCalls(row.calls)]);
  const groups = { Kernels: rows(trace.kernels), Modules: rows(trace.modules), Source: sources };
  if (trace.graphs.length) {
    const graph = explore.selection?.graph ?? 0;
    const data = await loadGraph(graph);
    const open = (pane, line, calls, node) => () => explore.selectCalls(calls ?? [], { graph, node, found: { pane, line } });
    groups[`Graph of ${trace.graphs[graph].id}`] = lines(data.graphText, (line, text) =>
      [text, open("graph", line, data.callsOfNode.get(data.nodeAtLine.get(line)), data.nodeAtLine.get(line))]);
    groups[`Generated code of ${trace.graphs[graph].id}`] = lines(data.codeText, (line, text) =>
      [text, open("code", line, data.callsAtLine.get(line))]);
  }
  return Object.entries(groups).filter(([, found]) => found.length);
}

function startSearch() {
  const [input, results] = ["search", "results"].map((id) => document.getElementById(id));
  async function update() {
    const typed = input.value;
    const groups = typed.trim() ? await matches(typed.trim().toLowerCase()) : null;
    if (input.value !== typed) return;
    results.hidden = !groups;
    fill(results, groups?.length === 0 && h("p", null, "Nothing matches."), groups?.map(([title, found]) => [
      h("h3", null, found.length > MATCHES ? `${title} (${MATCHES} of ${found.length})` : title),
      found.slice(0, MATCHES).map(([text, open]) =>
        h("a", { href: "#explore", class: "mono clip", onclick: action(() => { results.hidden = true; open(); }) }, text.slice(0, 300))),
    ]));
  }
  input.addEventListener("input", update);
  input.addEventListener("focus", update);
  input.addEventListener("keydown", (event) => event.key === "Enter" && results.querySelector("a")?.click());
  document.addEventListener("click", (event) => event.target.closest("#finder") || (results.hidden = true));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") results.hidden = true;
    if (event.key === "/" && !event.target.matches("input")) action(() => input.focus())(event);
  });
}

async function start() {
  trace = await unpack("trace");
  trace.callsAtLine = new Map();
  let count = 0;
  for (const graph of trace.graphs) {
    graph.calls = graph.callLines.map((lines) => {
      lines.forEach(([file, line]) => push(trace.callsAtLine, `${file}:${line}`, count));
      return count++;
    });
  }
  addEventListener("hashchange", followAddress);
  followAddress();
  startSearch();
  document.body.dataset.ready = "true";
}

start().catch((error) => fill(document.querySelector("main"), h("p", { class: "note" }, `This report could not be opened: ${error}`)));
