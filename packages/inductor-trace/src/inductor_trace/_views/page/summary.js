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
    rest.length > 0 && h("details", { "data-key": "findings" }, h("summary", null, `${rest.length} more`), rest)));
}

function topCard(title, rows, columns, group) {
  const top = rows.slice(0, TOP_ROWS);
  const element = card(title, `by ${trace.unit}`, table(group, costColumns(top, columns), top, { open: rowTarget }));
  element.firstChild.append(link({ view: "kernels", group, filter: null }, null, "All"));
  return rows.length > 0 && element;
}

function phasesCard() {
  const whole = trace.phases.reduce((sum, [, time]) => sum + time, 0);
  return whole > 0 && card("Compile time", "by phase", table("phases", [
    { title: "Share", width: "130px", value: (row) => row[1], show: (row) => bar(row[1] / whole, trace.phases[0][1] / whole, "tone-5") },
    { title: "Time", width: "76px", number: true, value: (row) => row[1], show: (row) => duration(row[1] * 1e6) },
    { title: "Phase", value: (row) => row[0] },
  ], trace.phases, { limit: TOP_ROWS }));
}

function unfusedCard() {
  const rows = trace.unfusedGroups.map((group) => ({ ...trace.graphs[group.graph].unfused[group.pair], ...group }));
  const place = (title, end) => ({ title, width: "190px", value: (row) => row[end] && placeName(row[end].file, row[end].line), show: (row) => sourceLink(row[end], row.graph) });
  return rows.length > 0 && wide(card("Not fused", "by the bytes that pass through memory in one run", table("unfused", [
    { title: "Bytes", width: "76px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) },
    { title: "Places", width: "62px", number: true, value: (row) => row.count },
    place("First", "from"),
    place("Second", "to"),
    { title: "Graph", width: "84px", value: (row) => trace.graphs[row.graph].kind },
    { title: "Why", wrap: true, value: (row) => row.reason },
  ], rows, { limit: TOP_ROWS, open: (row) => selecting("pair", row.graph, row.first, row.second) })));
}

// Failures, breaks and recompiles in one form. `text` is what its disclosure adds to its title.
function events() {
  const remedyOf = (event) => trace.findings.find((found) => found.severity !== "cost" && found.reason === event.reason)?.remedy;
  const form = (kind, title, text) => (event) => ({ kind, file: event.file, line: event.line, title: title(event), text: text(event), remedy: event.remedy ?? remedyOf(event) });
  const isNew = (event) => event.details.replace(/\s+/g, " ").trim() !== event.reason;
  return [
    ...trace.failures.map(form("Failed compiles", (event) => `${event.error}: ${event.reason}`, (event) => event.traceback || (isNew(event) ? event.details : ""))),
    ...trace.breaks.map(form("Graph breaks", (event) => event.reason, (event) => (isNew(event) ? event.details : ""))),
    ...trace.recompiles.map(form("Recompiles", (event) => `${event.function}: ${event.reason}`,
      (event) => (event.guards.length > 1 ? `The guard that failed in each earlier compile:\n${event.guards.join("\n")}` : ""))),
  ];
}

function eventDetails(event, key, isAtItsLine) {
  const place = isAtItsLine ? h("b", null, event.kind.slice(0, -1)) : placeLink(fileIndex(event.file), event.line);
  return h("div", { class: "event" }, place, " ", event.title, event.remedy && h("div", { class: "dim" }, event.remedy),
    event.text && h("details", { "data-key": key }, h("summary", null, event.kind === "Failed compiles" ? "Traceback" : "Details"), h("pre", null, event.text)));
}

function eventsCard(kind) {
  const own = trace.events.filter((event) => event.kind === kind);
  return own.length > 0 && wide(card(kind, "", own.map((event, index) => eventDetails(event, `${kind} ${index}`))));
}

function autotuningCard() {
  const rounds = trace.graphs.flatMap((graph) => graph.autotuning);
  const layout = (input) => `${input.dtype}[${input.size.join(", ")}] stride [${input.stride?.join(", ") ?? "open"}] on ${input.device}`;
  return rounds.length > 0 && wide(card("Autotuning", "", rounds.map((round, index) =>
    h("details", { "data-key": `round ${index}` },
      h("summary", null, sourceLink(round.source), ` ${round.op}: ${round.choices[0].name} was the fastest of ${round.choices.length}`),
      h("pre", null, round.inputs.map(layout).join("\n")),
      table(`round${index}`, [
        { title: "Time", width: "90px", number: true, value: (choice) => choice.time_us, show: (choice) => duration(choice.time_us) || "failed" },
        { title: "Choice", width: "260px", value: (choice) => choice.name },
        { title: "Description", wrap: true, value: (choice) => choice.description },
      ], round.choices)))));
}

function compilesCard() {
  const graphLink = (id) => {
    const index = trace.graphs.findIndex((graph) => graph.id === id);
    const { cached, failed, ranks } = trace.graphs[index];
    const remarks = [failed && "failed", cached && "cached", ranks].filter(Boolean).join("; ");
    return [link(selecting("graph", index), null, id), dim(remarks ? ` (${remarks}) ` : " ")];
  };
  const versions = new Set(trace.processes.map((process) => `torch ${process.torch ?? NOT_RECORDED}, Python ${process.python ?? NOT_RECORDED}`));
  return trace.compiles.length > 0 && wide(card("Compiles", [...versions].join("; "), table("compiles", [
    { title: "Id", width: "110px", value: (row) => row.id },
    { title: "Time", width: "76px", number: true, value: (row) => row.seconds, show: (row) => (row.seconds ? duration(row.seconds * 1e6) : dim("unknown")) },
    { title: "Function", value: (row) => row.name },
    { title: "Defined at", value: (row) => row.file, show: (row) => placeLink(fileIndex(row.file), row.line) },
    { title: "Graphs", wrap: true, value: (row) => row.graphs.length, show: (row) => row.graphs.map(graphLink) },
    { title: "Files", help: "These links work while the page is in the trace's folder", wrap: true, value: (row) => row.files.length, show: (row) =>
      h("details", null, h("summary", null, counted(row.files.length, "file")), row.files.map((file) =>
        h("div", null, h("a", { href: `./${file.split("/").map(encodeURIComponent).join("/")}`, class: "mono" }, file.split("/").slice(1).join("/"))))) },
  ], trace.compiles, { limit: 20 })));
}

const summary = {
  draw(view) {
    refill(view,
      statsCard(),
      trace.notes.map((note) => h("p", { class: "note wide" }, note)),
      findingsCard(),
      runTimeCard(),
      memoryCard(),
      rooflineCard(),
      trace.gaps.length > 0 && wide(card("Not collected", "", trace.gaps.map(([part, reason]) => h("div", null, h("b", null, part), `: ${reason}`)))),
      topCard("Kernels", trace.kernels, "share cost kernel calls gb bound", "Kernel"),
      topCard("Source lines", trace.lines, "share cost line text", "Line"),
      topCard("Modules", trace.layers, "share cost module backward", "Module"),
      phasesCard(),
      unfusedCard(),
      ["Failed compiles", "Graph breaks", "Recompiles"].map(eventsCard),
      autotuningCard(),
      compilesCard());
  },
};
