// The cards under the panes: the selected calls, the one that is shown, and what it was not fused with.

const moduleOf = (call) => call.sources[0]?.module ?? "";

function eventsAt(file, line) {
  const path = trace.files[file]?.path;
  return trace.events.filter((event) => event.file === path && event.line === line);
}

function callsCard({ calls, call, graph }) {
  const several = calls.length > 1;
  const of = (index) => trace.calls[index];
  const title = several ? `${calls.length} calls selected` : "The graph's calls";
  return h("div", { class: "card", id: "calls", "data-key": "calls" }, h("h2", null, title), table("calls", [
    !trace.imported && { width: "76px", number: true, value: (index) => duration(of(index).time) || size(of(index).bytes) },
    several && { width: "84px", value: (index) => dim(trace.graphs[of(index).graph].kind) },
    { value: (index) => clipped(of(index).kernel.replace(/^extern_kernels\.|^torch\.ops\./, "")) },
    !trace.imported && { width: "42%", value: (index) => clipped(moduleOf(of(index)), 16) },
  ].filter(Boolean), several ? calls : trace.graphs[graph].calls,
  { bare: true, current: call, open: (index) => (several ? { call: index } : selecting("call", index)) }));
}

function figures(call) {
  return [
    call.time != null && `${duration(call.time)} × ${counted(call.runs, "run")}`,
    trace.whole > 0 && !trace.imported && `${percent(call.cost / trace.whole)} of ${trace.timed ? "kernel time" : "bytes moved"}`,
    trace.imported && `Time, bytes and FLOPs are ${NOT_RECORDED} in a log.`,
    size(call.bytes), call.flops != null && `${amount(call.flops)}FLOP`.replace(/(\d)F/, "$1 F"),
    call.gb != null && `${rate(call.gb)} GB/s`, call.gflops != null && `${rate(call.gflops)} GFLOP/s`,
  ].filter(Boolean).map((figure) => figure.replaceAll(" ", "\u00a0")).join(" · ");
}

function callCard(selection) {
  const { data } = selection;
  const call = trace.calls[selection.call];
  const [top] = call.sources;
  const stack = nodesOf(selection, selection.call).flatMap((node) => data.origins[node] ?? []).map((origin) => data.stacks[origin])
    .find((frames) => frames.at(-1)[0] === top?.file && frames.at(-1)[1] === top.line) ?? [];
  return h("div", { class: "card", id: "call" },
    h("h2", null, clipped(call.kernel), h("small", null, trace.graphs[call.graph].kind), boundTag(call.bound)),
    h("p", null, figures(call)),
    table("sources", [
      { width: "58px", number: true, value: (source) => percent(source.share) },
      { width: "170px", value: (source) => sourceLink(source, call.graph) },
      { value: (source) => h("code", { title: source.module }, sourceText(source.file, source.line)) },
    ], call.sources, { bare: true, limit: 6 }),
    stack.length > 1 && [h("h2", { class: "below" }, "The first line is called from"), table("callers", [
      { width: "222px", value: (frame) => placeLink(...frame, call.graph) },
      { value: (frame) => h("code", null, sourceText(...frame)) },
    ], stack.slice(0, -1).reverse(), { bare: true })]);
}

function unfusedWithCard({ call, graph }) {
  const { calls, unfused } = trace.graphs[graph];
  const local = call - calls[0];
  // Several loops of one kernel may meet the same other call for the same reason.
  const alike = new Map();
  for (const pair of unfused.filter((pair) => pair.first === local || pair.second === local)) {
    push(alike, JSON.stringify([pair.first, pair.second, pair.from?.file, pair.from?.line, pair.to?.file, pair.to?.line, pair.reason]), pair);
  }
  const rows = [...alike.values()].map((pairs) => ({ ...pairs[0], count: pairs.length, bytes: pairs.reduce((sum, pair) => sum + pair.bytes, 0) }));
  const items = rows.sort((a, b) => b.bytes - a.bytes).map((pair) => {
    const other = calls[pair.first === local ? pair.second : pair.first];
    const which = pair.first === pair.second ? dim("another loop of this kernel")
      : link(selecting("call", other), { class: "ends" }, `#${other + 1}\u00a0`, clipped(trace.calls[other].kernel));
    return h("p", null, which, pair.bytes > 0 && dim(` · ${size(pair.bytes)}`), pair.count > 1 && dim(` · ${pair.count} places`), h("br"),
      sourceLink(pair.from, graph), " → ", sourceLink(pair.to, graph), h("br"),
      h("span", { title: pair.logged && `Inductor logged: ${pair.logged}` }, pair.reason));
  });
  const none = trace.imported ? `The reasons are ${NOT_RECORDED} in a log.` : "It has no neighbours.";
  return card("Not fused with", "", items.length ? items : h("p", { class: "dim" }, none));
}

function whyNoCall({ node, line, data }) {
  if (line) return "No kernel comes from this line.";
  if (!node) return "No kernel call is selected.";
  if (data.nodes.some(([name, isView]) => name === node && isView)) return "No kernel computes this node: it is an input or a view.";
  return "No kernel is known to compute this node. It may be a size or a constant, or have been optimised away.";
}

function detailCards(selection) {
  const events = selection.line && selection.step == null ? eventsAt(...selection.line) : [];
  const happened = events.length > 0 && card("On this line", "", events.map((event, index) => eventDetails(event, `here ${index}`, true)));
  if (selection.call != null) return [happened, callsCard(selection), callCard(selection), !happened && unfusedWithCard(selection)];
  return wide(happened || card("No kernel", "", h("p", null, whyNoCall(selection))));
}
