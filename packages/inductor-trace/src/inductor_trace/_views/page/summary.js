// The first view: what to fix, where the time goes, and what the compiler did.

const TOP_ROWS = 8;

function eventPlace({ file, line }) {
  const index = fileIndex(file);
  return file && [placeLink(index, line), " ", h("code", { class: "dim clip" }, sourceText(index, line))];
}

function statsCard() {
  const stat = (value, label, bad) => h("div", { class: bad && value ? "bad" : null }, h("b", null, value), dim(value === 1 ? label.replace(/s\b/, "") : label));
  const seconds = trace.phases.reduce((sum, [, time]) => sum + time, 0);
  const cached = trace.graphs.filter((graph) => graph.cached).length;
  const runs = Math.max(0, ...trace.graphs.map((graph) => graph.runs));
  return wide(h("div", { class: "card stats" },
    stat(trace.graphs.length, cached ? `graphs, ${cached} from the cache` : "graphs"),
    stat(trace.calls.length, "kernel calls"),
    trace.timed && stat(duration(trace.whole), `in kernels, over ${counted(runs, "run")}`),
    stat(seconds ? duration(seconds * 1e6) : NOT_RECORDED, "compiling"),
    stat(trace.breaks.length, "graph breaks", true),
    stat(trace.recompiles.length, "recompiles", true),
    stat(trace.failures.length, "failed compiles", true)));
}

function findingsCard() {
  const items = trace.findings.map((finding) =>
    h("div", { class: `finding ${finding.severity}` },
      h("div", null, h("b", null, finding.title), eventPlace(finding)),
      h("div", null, finding.reason, " ", dim(finding.remedy))));
  const rest = items.splice(5);
  return items.length > 0 && wide(card("Fix first", "", items,
    rest.length > 0 && h("details", null, h("summary", null, `${rest.length} more`), rest)));
}

function topCard(title, rows, columns, grouping) {
  const all = h("a", { href: "#kernels", onclick: () => Object.assign(kernels, { grouping, filter: "" }) }, "All");
  const element = card(title, `by ${trace.unit}`, costTable(rows.slice(0, TOP_ROWS), columns));
  element.firstChild.append(all);
  return rows.length > 0 && element;
}

function phasesCard() {
  const whole = trace.phases.reduce((sum, [, time]) => sum + time, 0);
  return whole > 0 && card("Compile time", "by phase", table([
    { title: "Share", width: "130px", value: (row) => row[1], show: (row) => bar(row[1] / whole, trace.phases[0][1] / whole) },
    { title: "Time", width: "76px", number: true, value: (row) => row[1], show: (row) => duration(row[1] * 1e6) },
    { title: "Phase", value: (row) => row[0] },
  ], trace.phases, { limit: TOP_ROWS }));
}

function unfusedCard() {
  const rows = trace.unfusedGroups.map((group) => ({ ...trace.graphs[group.graph].unfused[group.pair], ...group }));
  const place = (title, end) => ({ title, width: "190px", value: (row) => row[end] && placeName(row[end].file, row[end].line), show: (row) => sourceLink(row[end], row.graph) });
  return rows.length > 0 && wide(card("Not fused", "by the bytes that pass through memory in one run", table([
    { title: "Bytes", width: "76px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) },
    { title: "Places", width: "62px", number: true, value: (row) => row.count },
    place("First", "from"),
    place("Second", "to"),
    { title: "Graph", width: "84px", value: (row) => trace.graphs[row.graph].kind },
    { title: "Why", wrap: true, value: (row) => row.reason },
  ], rows, { limit: TOP_ROWS, open: (row) => explore.selectCalls([row.first, row.second].map((call) => trace.graphs[row.graph].calls[call])) })));
}

function eventsCard(title, events, heading, details) {
  return events.length > 0 && wide(card(title, "", events.map((event) =>
    h("details", null, h("summary", null, placeLink(fileIndex(event.file), event.line), " ", heading(event)), h("pre", null, details(event))))));
}

function autotuningCard() {
  const rounds = trace.graphs.flatMap((graph) => graph.autotuning);
  const layout = (input) => `${input.dtype}[${input.size.join(", ")}] stride [${input.stride?.join(", ") ?? "open"}] on ${input.device}`;
  return rounds.length > 0 && wide(card("Autotuning", "", rounds.map((round) =>
    h("details", null,
      h("summary", null, sourceLink(round.source), ` ${round.op}: ${round.choices[0].name} was the fastest of ${round.choices.length}`),
      h("pre", null, round.inputs.map(layout).join("\n")),
      table([
        { title: "Time", width: "90px", number: true, value: (choice) => choice.time_us, show: (choice) => duration(choice.time_us) || "failed" },
        { title: "Choice", width: "260px", value: (choice) => choice.name },
        { title: "Description", wrap: true, value: (choice) => choice.description },
      ], round.choices)))));
}

function compilesCard() {
  const link = (id) => {
    const index = trace.graphs.findIndex((graph) => graph.id === id);
    const { cached, failed, ranks } = trace.graphs[index];
    const remarks = [failed && "failed", cached && "cached", ranks].filter(Boolean).join("; ");
    return [h("a", { href: "#explore", onclick: action(() => explore.selectGraph(index)) }, id), dim(remarks ? ` (${remarks}) ` : " ")];
  };
  const versions = new Set(trace.processes.map((process) => `torch ${process.torch ?? NOT_RECORDED}, Python ${process.python ?? NOT_RECORDED}`));
  return trace.compiles.length > 0 && wide(card("Compiles", [...versions].join("; "), table([
    { title: "Id", width: "110px", value: (row) => row.id },
    { title: "Time", width: "76px", number: true, value: (row) => row.seconds, show: (row) => (row.seconds ? duration(row.seconds * 1e6) : dim("unknown")) },
    { title: "Function", value: (row) => row.name },
    { title: "Defined at", value: (row) => row.file, show: (row) => placeLink(fileIndex(row.file), row.line) },
    { title: "Graphs", wrap: true, value: (row) => row.graphs.length, show: (row) => row.graphs.map(link) },
    { title: "Files", help: "These links work while the page is in the trace's folder", wrap: true, value: (row) => row.files.length, show: (row) =>
      h("details", null, h("summary", null, counted(row.files.length, "file")), row.files.map((file) =>
        h("div", null, h("a", { href: `./${file.split("/").map(encodeURIComponent).join("/")}`, class: "mono" }, file.split("/").slice(1).join("/"))))) },
  ], trace.compiles, { limit: 20 })));
}

const summary = {
  show() {
    const view = document.getElementById("view-summary");
    if (view.firstChild) return;
    fill(view,
      statsCard(),
      trace.notes.map((note) => h("p", { class: "note wide" }, note)),
      findingsCard(),
      runTimeCard(),
      memoryCard(),
      trace.gaps.length > 0 && wide(card("Not collected", "", trace.gaps.map(([part, reason]) => h("div", null, h("b", null, part), `: ${reason}`)))),
      topCard("Kernels", trace.kernels, "share cost kernel calls gb bound", "Kernel"),
      topCard("Source lines", trace.lines, "share cost line text", "Line"),
      topCard("Modules", trace.layers, "share cost module backward", "Module"),
      phasesCard(),
      unfusedCard(),
      eventsCard("Failed compiles", trace.failures, (event) => `${event.error}: ${event.reason}`, (event) => event.details),
      eventsCard("Graph breaks", trace.breaks, (event) => event.reason, (event) => event.details),
      eventsCard("Recompiles", trace.recompiles, (event) => `${event.function}: ${event.reason}`,
        (event) => `The guard that failed in each earlier compile:\n${event.guards.join("\n")}`),
      autotuningCard(),
      compilesCard());
  },
};
