// Three linked panes: the user's source, the FX graph and the generated code.

const explore = {
  // The panes outlive a change of state, so that they keep their scrolling.
  build(view) {
    const options = trace.files.map((file, index) => h("option", { value: index, title: file.path }, file.name));
    this.fileChooser = h("select", { class: "clip", "aria-label": "File", onchange: (event) => go({ file: event.target.value }) }, options);
    this.codeName = h("code", { class: "dim clip" });
    this.source = new Listing("pane-source", "Source", this.fileChooser);
    this.fx = new Listing("pane-graph", "Graph", h("code", { class: "dim clip" }, "fx_graph_transformed.py"));
    this.code = new Listing("pane-code", "Generated code", this.codeName);
    this.tools = h("div", { class: "tools" });
    this.details = h("div", { id: "selection" });
    fill(view, this.tools, h("div", { class: "panes" }, this.source.element, this.fx.element, this.code.element), this.details);
  },

  draw(view, state, selection) {
    if (!view.firstChild) this.build(view);
    const neighbour = (by) => trace.calls[selection.call + by] && selecting("call", selection.call + by);
    const bounds = new Set(trace.graphs[selection.graph]?.calls.map((call) => trace.calls[call].bound ?? "unknown"));
    refill(this.tools, graphChooser(selection.graph), button("←", neighbour(-1), { label: "Previous call" }),
      button("→", neighbour(1), { label: "Next call" }), strip(selection), [...bounds].sort().map(boundTag));
    refill(this.details, detailCards(selection));
    this.details.querySelector(".current")?.scrollIntoView({ block: "nearest" });
    this.drawSource(selection, indexIn(trace.files, state.file));
    if (selection.data) this.drawGraphAndCode(selection);
  },

  drawSource(selection, chosenFile) {
    const { line, node, call, graph, data } = selection;
    const top = trace.calls[call]?.sources[0];
    const main = line ?? (node ? data.stackOf(node).at(-1) : top && [top.file, top.line]);
    const file = chosenFile ?? main?.[0] ?? 0;
    const others = line ? [] : selectedNodes(selection)[0].flatMap((name) => data.stackOf(name));
    const inFile = (places) => places.filter((place) => place?.[0] === file).map((place) => place[1]);
    const shares = new Map(trace.lines.filter((row) => row.key[0] === file).map((row) => [row.key[1], row.cost / trace.whole]));
    const isLive = (number) => trace.callsAtLine.has(`${file}:${number}`) || eventsAt(file, number).length > 0;
    this.fileChooser.value = file;
    this.source.show(trace.files[file]?.lines, inFile([main]), inFile(others), {
      leadsTo: (number) => isLive(number) && selecting("line", file, number, graph),
      heat: (number) => shares.get(number) >= 0.001 && percent(shares.get(number)),
    });
  },

  drawGraphAndCode(selection) {
    const { data, calls, call, graph, text } = selection;
    const chosen = (pane) => (text?.[0] === pane ? [text[1]] : []);
    const lines = (nodes) => nodes.map((node) => data.lineOfNode.get(node)).filter(Boolean).sort((a, b) => a - b);
    const [main, others] = selectedNodes(selection).map(lines);
    this.fx.show(data.graphText, [...chosen("fx"), ...main], others, {
      leadsTo: (line) => data.nodeAtLine.has(line) && selecting("node", graph, data.nodeAtLine.get(line)),
    });
    const sites = (indices) => indices.filter((index) => trace.calls[index]?.graph === graph).map((index) => trace.calls[index].codeLine);
    const definition = data.linesOfKernel.get(trace.calls[call]?.kernel) ?? [];
    this.codeName.textContent = trace.graphs[graph].codeFile;
    this.code.show(data.codeText, [...chosen("code"), ...sites([call]), ...definition.slice(0, 1)], [...definition, ...sites(calls)], {
      leadsTo: (line) => data.callsAtLine.has(line) && selecting("code", graph, line),
    });
  },
};

// The graph's calls in their order, each as wide as its cost. The arrow buttons do the same for the keyboard.
function strip({ graph, calls }) {
  const chosen = new Set(calls);
  return h("div", { id: "strip" }, trace.graphs[graph]?.calls.map((index) => {
    const { kernel, cost, bound } = trace.calls[index];
    return h("i", { class: `${bound ?? "unknown"}${chosen.has(index) ? " chosen" : ""}`, title: kernel,
      style: `flex-grow:${trace.whole ? (1e4 * cost) / trace.whole : 1}`, onclick: () => go(selecting("call", index)) });
  }));
}
