// Three linked panes: the user's source, the FX graph and the generated code.

function push(map, key, value) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(value);
}

// The line of each node. A subgraph is printed as a nested class, and its nodes are named after it.
function nodeLines(lines, origins) {
  const found = new Map();
  const scopes = [];
  lines.forEach((text, index) => {
    const nested = text.match(/^( +)class (\S+)\(/);
    if (nested) scopes.splice(nested[1].length / 4 - 1, Infinity, nested[2]);
    const name = [...scopes, text.match(/^ +(\w+)(?::| = )/)?.[1]].join(".");
    if (Object.hasOwn(origins, name)) found.set(name, index + 1);
  });
  return found;
}

// A kernel is a string, a C++ function, or from torch 2.16 a Python function of the wrapper's file.
const DEFINITIONS = [
  { first: /^(\w+) = async_compile\.\w+\(.*'''/, last: /^'''/ },
  { first: /^extern "C"\s+void\s+(\w+)\(.*[^;]$/, last: /^}/ },
  { first: /^def (triton_\w+)\(/, after: /^[^\s)]/ },
];

// The lines that define each generated kernel.
function kernelLines(lines) {
  const found = new Map();
  let name, form;
  lines.forEach((text, index) => {
    if (name && form.after?.test(text)) name = null;
    const opened = !name && DEFINITIONS.find(({ first }) => first.test(text));
    if (opened) [name, form] = [text.match(opened.first)[1], opened];
    if (name) push(found, name, index + 1);
    if (name && !opened && form.last?.test(text)) name = null;
  });
  return found;
}

// A pane is narrow, so the operator goes first, and the type and bookkeeping last or not at all.
function compactNode(text) {
  return text
    .replace(/^ {8}/, "")
    .replace(/# File: .*[/\\](\S+:\d+) in \S+, code:/, "# $1 ")
    .replace(/; {2}[\w =]+ = None$/, "")
    .replace(/^(\s*\w+): "([^"]*)" = (.*)/, "$1 = $3  # $2")
    .replace(/torch\.ops\.([\w.]+?)(\.default)?\(/, "$1(");
}

const halfIndent = (text) => text.replace(/^ +/, (spaces) => spaces.slice(spaces.length / 2));

const loadedGraphs = new Map();

async function loadGraph(index) {
  const data = await unpack(`graph-${index}`);
  if (!loadedGraphs.has(index)) {
    const [graphText, codeText] = [data.graph?.split("\n"), data.code?.split("\n")];
    const lineOfNode = nodeLines(graphText ?? [], data.origins);
    const linesOfKernel = kernelLines(codeText ?? []);
    const [callsAtLine, callsOfNode] = [new Map(), new Map()];
    trace.graphs[index].calls.forEach((call, local) => {
      push(callsAtLine, trace.calls[call].codeLine, call);
      data.calls[local].forEach((node) => push(callsOfNode, node, call));
    });
    for (const [kernel, lines] of linesOfKernel) {
      const calls = trace.graphs[index].calls.filter((call) => trace.calls[call].kernel === kernel);
      if (calls.length) lines.forEach((line) => callsAtLine.set(line, calls));
    }
    const nodeAtLine = new Map([...lineOfNode].map(([node, line]) => [line, node]));
    // Ends with the node's own line.
    const stackOf = (node) => (data.origins[node] ?? []).toReversed().flatMap((origin) => data.stacks[origin]);
    loadedGraphs.set(index, { ...data, graphText: graphText?.map(compactNode), codeText: codeText?.map(halfIndent), lineOfNode, nodeAtLine, linesOfKernel, callsAtLine, callsOfNode, stackOf });
  }
  return loadedGraphs.get(index);
}

const explore = {
  // {graph, calls, call, line, node, codeLine, from}: `calls` may span graphs, `call` is the one shown.
  selection: null,

  show() {
    if (!this.selection) this.selectGraph(trace.calls[this.costliest(trace.calls.keys())]?.graph ?? 0);
  },

  costliest(calls) {
    return [...calls].sort((a, b) => trace.calls[b].cost - trace.calls[a].cost)[0];
  },

  selectGraph(graph) {
    const call = this.costliest(trace.graphs[graph]?.calls ?? []);
    return this.select({ graph, calls: call == null ? [] : [call] });
  },

  selectCalls(calls, more) {
    return this.select({ calls: [...new Set(calls)], ...more });
  },

  selectLine(file, line, graph, from) {
    const calls = [...(trace.callsAtLine.get(`${file}:${line}`) ?? [])];
    calls.sort((a, b) => trace.calls[b].cost - trace.calls[a].cost);
    const call = calls.find((index) => trace.calls[index].graph === graph);
    return this.select({ calls, call, graph, line: [file, line], from });
  },

  async select(selection) {
    selection.call ??= selection.calls[0];
    selection.graph = trace.calls[selection.call]?.graph ?? selection.graph ?? this.selection?.graph ?? 0;
    this.selection = selection;
    showView("explore");
    this.build();
    const view = document.getElementById("view-explore");
    view.ariaBusy = "true";
    const data = trace.graphs.length ? await loadGraph(selection.graph) : null;
    if (this.selection !== selection) return;
    this.data = data;
    this.drawSource(null, selection.from !== "source");
    if (data) this.drawGraphAndCode();
    this.drawDetails();
    view.ariaBusy = "false";
  },

  build() {
    if (this.source) return;
    const options = trace.files.map((file, index) => h("option", { value: index, title: file.path }, file.name));
    this.fileChooser = h("select", { class: "clip", "aria-label": "File", onchange: (event) => this.drawSource(+event.target.value) }, options);
    this.source = new Listing("pane-source", "Source", this.fileChooser, (line) =>
      this.selectLine(+this.fileChooser.value, line, this.selection.graph, "source"));
    this.fx = new Listing("pane-graph", "Graph", h("code", { class: "dim clip" }, "fx_graph_transformed.py"), (line) => {
      const node = this.data.nodeAtLine.get(line);
      this.selectCalls(this.data.callsOfNode.get(node) ?? [], { node, from: "graph" });
    });
    this.codeName = h("code", { class: "dim clip" });
    this.code = new Listing("pane-code", "Generated code", this.codeName, (line) =>
      this.selectCalls(this.data.callsAtLine.get(line), { from: "code" }));
    this.graphChooser = graphChooser((graph) => this.selectGraph(graph));
    const callAt = (event) => this.spans?.find((span) => event.offsetX <= span.end)?.call;
    this.strip = h("canvas", { id: "strip",
      onclick: (event) => callAt(event) != null && this.selectCalls([callAt(event)]),
      onmousemove: (event) => (this.strip.title = trace.calls[callAt(event)]?.kernel ?? "") });
    new ResizeObserver(() => this.drawStrip()).observe(this.strip);
    const move = (by, sign, label) => h("button", { title: label, "aria-label": label, onclick: () => {
      if (trace.calls[this.selection.call + by]) this.selectCalls([this.selection.call + by]);
    } }, sign);
    this.details = h("div", { id: "selection" });
    fill(document.getElementById("view-explore"),
      h("div", { class: "tools" }, this.graphChooser, move(-1, "←", "Previous call"), move(1, "→", "Next call"), this.strip,
        ["compute", "memory", "overhead"].map(boundTag)),
      h("div", { class: "panes" }, this.source.element, this.fx.element, this.code.element),
      this.details);
  },

  // The selected nodes of the graph that is shown: those of the current call, and all others.
  nodes() {
    const { calls, call, graph, line, node } = this.selection;
    const of = (index) => (trace.calls[index]?.graph === graph ? this.data.calls[index - trace.graphs[graph].calls[0]] : []);
    if (!this.data) return [[], []];
    if (node) return [[node], of(call)];
    if (!line) return [of(call), calls.flatMap(of)];
    const atLine = (name) => this.data.stackOf(name).some(([file, number]) => file === line[0] && number === line[1]);
    return [of(call).filter(atLine), Object.keys(this.data.origins).filter(atLine)];
  },

  drawSource(chosenFile, scroll = true) {
    const { line, node, call } = this.selection;
    const top = trace.calls[call]?.sources[0];
    const main = line ?? (node ? this.data.stackOf(node).at(-1) : top && [top.file, top.line]);
    const file = chosenFile ?? main?.[0] ?? +this.fileChooser.value;
    const others = line ? [] : this.nodes()[0].flatMap((name) => this.data.stackOf(name));
    const inFile = (places) => places.filter((place) => place?.[0] === file).map((place) => place[1]);
    const shares = new Map(trace.lines.filter((row) => row.key[0] === file).map((row) => [row.key[1], row.cost / trace.whole]));
    this.fileChooser.value = file;
    this.source.setText(trace.files[file]?.lines, (number) => trace.callsAtLine.has(`${file}:${number}`),
      (number) => shares.get(number) >= 0.001 && percent(shares.get(number)));
    this.source.mark(inFile([main]), inFile(others), scroll);
  },

  drawGraphAndCode() {
    const { data, selection: { calls, call, graph, from, found } } = this;
    this.graphChooser.value = graph;
    this.codeName.textContent = trace.graphs[graph].codeFile;
    const lines = (nodes) => nodes.map((node) => data.lineOfNode.get(node)).filter(Boolean).sort((a, b) => a - b);
    this.fx.setText(data.graphText, (line) => data.nodeAtLine.has(line));
    const [main, others] = this.nodes().map(lines);
    this.fx.mark(found?.pane === "graph" ? [found.line] : main, others, from !== "graph");
    const sites = (indices) => indices.filter((index) => trace.calls[index]?.graph === graph).map((index) => trace.calls[index].codeLine);
    const definition = data.linesOfKernel.get(trace.calls[call]?.kernel) ?? [];
    const first = found?.pane === "code" ? [found.line] : [...sites([call]), ...definition.slice(0, 1)];
    this.code.setText(data.codeText, (line) => data.callsAtLine.has(line));
    this.code.mark(first, [...definition, ...sites(calls)], from !== "code");
    this.drawStrip();
  },

  // The graph's calls in their order, each as wide as its cost.
  drawStrip() {
    const { strip, selection } = this;
    const calls = trace.graphs[selection.graph]?.calls ?? [];
    const [width, height] = [strip.clientWidth, strip.clientHeight];
    [strip.width, strip.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = strip.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const tones = Object.fromEntries([...strip.parentNode.querySelectorAll(".tag")].map((tag) => [tag.textContent, getComputedStyle(tag).color]));
    const whole = calls.reduce((sum, call) => sum + trace.calls[call].cost, 0);
    const chosen = new Set(selection.calls);
    let end = 0;
    this.spans = calls.map((call) => {
      const length = width * (whole ? trace.calls[call].cost / whole : 1 / calls.length);
      pen.fillStyle = tones[trace.calls[call].bound] ?? tones.overhead;
      pen.globalAlpha = chosen.has(call) ? 1 : 0.35;
      pen.fillRect(end, 0, Math.max(length - 1, chosen.has(call) ? 2 : length * 0.7), height);
      return { call, end: (end += length) };
    });
  },

  drawDetails() {
    const { selection } = this;
    const call = trace.calls[selection.call];
    if (!call) {
      const reason = selection.node ? "No kernel computes this node: it is an input or a view." : selection.line ? "No kernel comes from this line." : "No kernel call is selected.";
      return fill(this.details, wide(card("No kernel", "", h("p", null, reason))));
    }
    const graph = trace.graphs[call.graph];
    const figures = [
      call.time != null && `${duration(call.time)} × ${counted(call.runs, "run")}`,
      trace.whole > 0 && !trace.imported && `${percent(call.cost / trace.whole)} of ${trace.timed ? "kernel time" : "bytes moved"}`,
      trace.imported && `Time, bytes and FLOPs are ${NOT_RECORDED} in a log.`,
      size(call.bytes), call.flops != null && `${amount(call.flops)}FLOP`.replace(/(\d)F/, "$1 F"),
      call.gb != null && `${rate(call.gb)} GB/s`, call.gflops != null && `${rate(call.gflops)} GFLOP/s`,
    ].filter(Boolean).map((figure) => figure.replaceAll(" ", "\u00a0")).join(" · ");
    const oneKernel = selection.calls.every((index) => trace.calls[index].kernel === call.kernel);
    const selected = selection.calls.length > 1 && table([
      { width: "78px", number: true, value: (index) => duration(trace.calls[index].time) || size(trace.calls[index].bytes) },
      { width: "78px", value: (index) => dim(trace.graphs[trace.calls[index].graph].kind) },
      { value: (index) => (oneKernel ? h("code", null, trace.calls[index].sources[0]?.module) : kernelName(trace.calls[index].kernel)) },
    ], selection.calls, { bare: true, current: selection.call, limit: 50, open: (index) =>
      this.select({ ...selection, call: index, from: selection.line && selection.from, found: null }) });
    const sources = table([
      { width: "56px", number: true, value: (source) => percent(source.share) },
      { width: "180px", value: (source) => sourceLink(source, call.graph) },
      { value: (source) => h("code", { title: source.module }, sourceText(source.file, source.line)) },
    ], call.sources, { bare: true, limit: 6 });
    const local = selection.call - graph.calls[0];
    const [top] = call.sources;
    const stack = this.data.calls[local].flatMap((node) => this.data.origins[node] ?? []).map((origin) => this.data.stacks[origin])
      .find((frames) => frames.at(-1)[0] === top?.file && frames.at(-1)[1] === top.line) ?? [];
    const callers = stack.length > 1 && [h("h2", { class: "below" }, "The first line is called from"), table([
      { width: "236px", value: (frame) => placeLink(...frame, call.graph) },
      { value: (frame) => h("code", null, sourceText(...frame)) },
    ], stack.slice(0, -1).reverse(), { bare: true })];
    const pairs = graph.unfused.filter((pair) => pair.first === local || pair.second === local).sort((a, b) => b.bytes - a.bytes).map((pair) => {
      const other = graph.calls[pair.first === local ? pair.second : pair.first];
      const which = pair.first === pair.second ? dim("two loops of this kernel")
        : h("a", { href: "#explore", title: trace.calls[other].kernel, onclick: action(() => this.selectCalls([other])) }, pair.first === local ? "a later call" : "an earlier call");
      return h("p", null, sourceLink(pair.from, call.graph), " → ", sourceLink(pair.to, call.graph), dim(" · "), which, pair.bytes != null && dim(` · ${size(pair.bytes)}`),
        h("br"), h("span", { title: pair.logged && `Inductor logged: ${pair.logged}` }, pair.reason));
    });
    fill(this.details,
      h("div", { class: "card", id: "call" }, h("h2", null, h("div", { class: "clip" }, kernelName(call.kernel)), h("small", null, graph.kind), boundTag(call.bound)),
        h("p", null, figures), selected && [h("h2", null, `${selection.calls.length} calls selected`), selected]),
      card("Source lines", top?.module, sources, callers),
      card("Not fused with", "", pairs.length ? pairs : h("p", { class: "dim" }, trace.imported ? `The reasons are ${NOT_RECORDED} in a log.` : "It has no neighbours.")));
  },
};
