// Sortable tables of where the time goes: by kernel, call, source line and module.

const topCall = (row) => trace.calls[row.calls[0]];
const graphKinds = (row) => [...new Set(row.calls.map((call) => trace.graphs[trace.calls[call].graph].kind))].sort().reverse().join(", ");

const COLUMNS = {
  share: (rows) => {
    const most = rows.reduce((largest, row) => Math.max(largest, row.cost), 0) / trace.whole;
    return { title: "Share", width: "130px", value: (row) => row.cost, show: (row) => bar(row.cost / trace.whole || 0, most, row.bound) };
  },
  cost: () => ({ title: trace.timed ? "Time" : trace.imported ? "Count" : "Moved", help: trace.timed && "Summed over all timed runs", width: "76px", number: true, value: (row) => row.cost, show: (row) => cost(row.cost) }),
  each: () => ({ title: "Each run", width: "80px", number: true, value: (row) => row.time, show: (row) => duration(row.time) }),
  order: () => ({ title: "#", help: "Order of execution", width: "52px", number: true, value: (row) => row.calls[0] + 1 }),
  kernel: () => ({ title: "Kernel", value: (row) => topCall(row).kernel, show: (row) => kernelName(topCall(row).kernel) }),
  calls: () => ({ title: "Calls", help: "Places in the generated code", width: "56px", number: true, value: (row) => row.calls.length }),
  graph: () => ({ title: "Graph", width: "135px", value: graphKinds }),
  bytes: () => ({ title: "Bytes", width: "78px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) }),
  flops: () => ({ title: "FLOPs", width: "70px", number: true, value: (row) => row.flops, show: (row) => amount(row.flops) }),
  gb: () => ({ title: "GB/s", width: "60px", number: true, value: (row) => row.gb, show: (row) => rate(row.gb) }),
  gflops: () => ({ title: "GFLOP/s", width: "78px", number: true, value: (row) => row.gflops, show: (row) => rate(row.gflops) }),
  bound: () => ({ title: "Bound by", help: "Judged from bytes and FLOPs, beside the peaks of the machine if it was timed", width: "82px", value: (row) => row.bound, show: (row) => boundTag(row.bound) }),
  source: () => ({
    title: "Main line", width: "190px",
    value: (row) => topCall(row).sources.map((source) => placeName(source.file, source.line))[0],
    show: (row) => sourceLink(topCall(row).sources[0], topCall(row).graph),
  }),
  owner: () => ({ title: "Module", value: (row) => topCall(row).sources[0]?.module }),
  line: () => ({ title: "Line", width: "190px", value: (row) => placeName(...row.key), show: (row) => placeLink(...row.key) }),
  text: () => ({ title: "Code", value: (row) => sourceText(...row.key), show: (row) => h("code", { title: sourceText(...row.key) }, sourceText(...row.key)) }),
  module: () => ({ title: "Module", value: (row) => row.key, show: (row) => h("code", null, row.key) }),
  backward: () => ({ title: "Backward", width: "84px", number: true, value: (row) => row.backward, show: (row) => (row.backward ? percent(row.backward) : "") }),
};

function costTable(rows, names, options) {
  const useless = trace.timed ? [] : ["each", "gb", "gflops", "bytes"];
  if (trace.imported) useless.push("flops", "bound", "owner", "calls");
  if (!trace.graphs.some((graph) => graph.kind === "backward")) useless.push("backward");
  const columns = names.split(" ").filter((name) => !useless.includes(name)).map((name) => COLUMNS[name](rows));
  const open = (row) => (Array.isArray(row.key) ? explore.selectLine(...row.key) : explore.selectCalls(row.calls));
  return table(columns, rows, { open, ...options });
}

const kernels = {
  grouping: "Kernel",
  filter: "",

  show() {
    const calls = trace.calls.map((call, index) => ({ ...call, calls: [index] })).sort((a, b) => b.cost - a.cost);
    const groupings = {
      Kernel: [trace.kernels, "share cost kernel calls graph bytes flops gb gflops bound source", "All calls of a kernel together."],
      Call: [calls, "order share each cost kernel graph bytes flops gb gflops bound source owner", "Bytes and FLOPs are for one run."],
      Line: [trace.lines, "share cost line text calls backward bytes flops bound", "A fused kernel is split among its lines by an estimate of their work."],
      Module: [trace.modules, "share cost module calls backward bytes flops bound", "A module includes its submodules."],
    };
    const body = h("div");
    const draw = () => {
      const [rows, columns] = groupings[this.grouping];
      const shown = columns.split(" ").filter((name) => /kernel|graph|bound|source|owner|line|text|module/.test(name)).map((name) => COLUMNS[name](rows));
      const wanted = this.filter.toLowerCase();
      fill(body, costTable(rows.filter((row) => shown.some((column) => column.value(row)?.toLowerCase().includes(wanted))), columns));
    };
    const buttons = Object.keys(groupings).map((name) =>
      h("button", { "aria-pressed": String(name === this.grouping), onclick: () => { this.grouping = name; this.show(); } }, name));
    const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: this.filter,
      oninput: (event) => { this.filter = event.target.value; draw(); } });
    draw();
    fill(document.getElementById("view-kernels"),
      h("div", { class: "card" }, h("div", { class: "tools" }, dim("Group by"), buttons, filter, dim(groupings[this.grouping][2])), body));
  },
};
