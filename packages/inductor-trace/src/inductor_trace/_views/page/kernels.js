// Sortable tables of where the time goes: by kernel, call, source line and module.

const topCall = (row) => trace.calls[row.calls[0]];
const graphKinds = (row) => [...new Set(row.calls.map((call) => trace.graphs[trace.calls[call].graph].kind))].sort().reverse().join(", ");

const isSummed = (rows) => trace.timed && rows[0]?.key != null;

const COLUMNS = {
  share: (rows) => {
    const most = rows.reduce((largest, row) => Math.max(largest, row.cost), 0) / trace.whole;
    return { title: "Share", width: "110px", value: (row) => row.cost, show: (row) => bar(row.cost / trace.whole || 0, most, row.bound) };
  },
  cost: () => ({ title: trace.timed ? "All runs" : trace.imported ? "Count" : "Moved", help: trace.timed && "The time, summed over all timed runs", width: "76px", number: true, value: (row) => row.cost, show: (row) => cost(row.cost) }),
  each: () => ({ title: "One run", help: "The mean time of one run", width: "76px", number: true, value: (row) => row.time, show: (row) => duration(row.time) }),
  order: () => ({ title: "#", help: "Order of execution", width: "48px", number: true, value: (row) => row.calls[0] + 1 }),
  kernel: () => ({ title: "Kernel", value: (row) => topCall(row).kernel, show: (row) => clipped(topCall(row).kernel) }),
  calls: () => ({ title: "Calls", help: "Places in the generated code", width: "56px", number: true, value: (row) => row.calls.length }),
  graph: (rows) => ({ title: "Graph", width: rows.some((row) => graphKinds(row).includes(",")) ? "140px" : "84px", value: graphKinds }),
  bytes: (rows) => ({ title: isSummed(rows) ? "Bytes, all runs" : "Bytes a run", width: isSummed(rows) ? "116px" : "96px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) }),
  flops: (rows) => ({ title: isSummed(rows) ? "FLOPs, all runs" : "FLOPs a run", width: "120px", number: true, value: (row) => row.flops, show: (row) => amount(row.flops) }),
  gb: () => ({ title: "GB/s", width: "60px", number: true, value: (row) => row.gb, show: (row) => rate(row.gb) }),
  gflops: () => ({ title: "GFLOP/s", width: "78px", number: true, value: (row) => row.gflops, show: (row) => rate(row.gflops) }),
  bound: () => ({ title: "Bound by", help: "Judged from bytes and FLOPs, beside the peaks of the machine if it was timed", width: "82px", value: (row) => row.bound, show: (row) => boundTag(row.bound) }),
  source: () => ({
    title: "Main line", width: "170px",
    value: (row) => topCall(row).sources.map((source) => placeName(source.file, source.line))[0],
    show: (row) => sourceLink(topCall(row).sources[0], topCall(row).graph),
  }),
  owner: () => ({ title: "Module", value: (row) => moduleOf(topCall(row)), show: (row) => clipped(moduleOf(topCall(row)), 16) }),
  line: () => ({ title: "Line", width: "190px", value: (row) => placeName(...row.key), show: (row) => placeLink(...row.key) }),
  text: () => ({ title: "Code", value: (row) => sourceText(...row.key), show: (row) => h("code", { title: sourceText(...row.key) }, sourceText(...row.key)) }),
  module: () => ({ title: "Module", value: (row) => row.key, show: (row) => h("code", null, row.key) }),
  backward: () => ({ title: "Backward", width: "84px", number: true, value: (row) => row.backward, show: (row) => (row.backward ? percent(row.backward) : "") }),
};

function rowTarget(row) {
  if (row.key == null) return selecting("call", row.calls[0]);
  if (Array.isArray(row.key)) return selecting("line", ...row.key);
  return trace.kernels.includes(row) ? selecting("kernel", trace.kernels.indexOf(row)) : selecting("module", row.key);
}

function costColumns(rows, names) {
  const useless = trace.timed ? [] : ["each", "gb", "gflops", ...(names.includes("cost") ? ["bytes"] : [])];
  if (trace.imported) useless.push("bytes", "flops", "bound", "owner", "calls");
  if (!trace.graphs.some((graph) => graph.kind === "backward")) useless.push("backward");
  return names.split(" ").filter((name) => !useless.includes(name)).map((name) => COLUMNS[name](rows));
}

const GROUPINGS = {
  Kernel: [() => trace.kernels, "share cost kernel calls graph bytes flops gb gflops bound source", "All calls of a kernel are added up."],
  Call: [() => byCost([...trace.calls.keys()]).map((index) => ({ ...trace.calls[index], calls: [index] })),
    "order share each kernel owner graph bytes gb gflops bound source", "A call is one place in the generated code."],
  Line: [() => trace.lines, "share cost line text calls backward bytes flops bound", "A fused kernel is split among its lines by an estimate of their work."],
  Module: [() => trace.modules, "share cost module calls backward bytes flops bound", "A module includes its submodules."],
};

const kernels = {
  // The filter's box outlives a change of state, so that typing goes on undisturbed.
  build(view) {
    this.filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: ({ target }) => go({ filter: target.value }, { replace: true }) });
    [this.buttons, this.remark, this.body] = [h("div", { class: "tools" }), dim(), h("div", { class: "card" })];
    fill(view, h("div", { class: "tools" }, dim("Group by"), this.buttons, this.filter, this.remark), this.body);
  },

  draw(view, { group, filter = "" }) {
    if (!view.firstChild) this.build(view);
    if (!Object.hasOwn(GROUPINGS, group)) group = "Kernel";
    const [rowsOf, names, remark] = GROUPINGS[group];
    const rows = rowsOf();
    const columns = costColumns(rows, names);
    const words = filter.toLowerCase().split(/\s+/);
    const textOf = (row) => columns.map((column) => column.value(row)).filter((value) => typeof value === "string").join("\n").toLowerCase();
    const shown = rows.filter((row) => words.every((word) => textOf(row).includes(word)));
    if (this.filter.value !== filter) this.filter.value = filter;
    this.remark.textContent = remark;
    refill(this.buttons, Object.keys(GROUPINGS).map((name) => button(name, { group: name }, { pressed: name === group })));
    refill(this.body, shown.length ? table("kernels", columns, shown, { open: rowTarget })
      : h("p", null, rows.length ? "No row has all the words of the filter." : "The trace has no kernel calls."));
  },
};
