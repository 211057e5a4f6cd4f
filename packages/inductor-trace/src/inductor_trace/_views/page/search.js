// The search box. It finds text in every part of the trace, and each result is a link.

const MATCHES = 8;
const MOST_MATCHES = 500;

// Groups of [text, the change of state that it leads to].
async function matches(query) {
  const has = (text) => text.toLowerCase().includes(query);
  const sources = trace.files.flatMap((file, index) =>
    (file.lines ?? []).flatMap((text, before) => {
      const name = placeName(index, before + 1);
      const live = trace.callsAtLine.has(`${index}:${before + 1}`);
      return has(text) || (live && has(name)) || name.toLowerCase() === query
        ? [[`${name}  ${text.trim()}`, selecting("line", index, before + 1), live]] : [];
    })).sort((a, b) => b[2] - a[2]);
  const totals = (rows, target) => rows.flatMap((row, index) => (has(row.key) ? [[`${row.key}  (${cost(row.cost)})`, target(row, index)]] : []));
  const groups = {
    Kernels: totals(trace.kernels, (row, index) => selecting("kernel", index)),
    Modules: totals(trace.modules, (row) => selecting("module", row.key)),
    "Breaks, recompiles and failures": trace.events.filter((event) => has(`${event.title} ${event.text}`)).map((event) =>
      [event.title, event.file && event.line ? selecting("line", fileIndex(event.file), event.line) : { view: "summary" }]),
    Source: sources,
  };
  for (const [graph, { id }] of trace.graphs.entries()) {
    const data = await loadGraph(graph);
    const lines = (texts, target) => (texts ?? []).flatMap((text, before) => (has(text) ? [[text.trim(), target(before + 1)]] : []));
    groups[`Graph of ${id}`] = lines(data.graphText, (line) =>
      (data.nodeAtLine.has(line) ? selecting("node", graph, data.nodeAtLine.get(line)) : selecting("fx", graph, line)));
    groups[`Generated code of ${id}`] = lines(data.codeText, (line) => selecting("code", graph, line));
  }
  return Object.entries(groups).filter(([, found]) => found.length);
}

function resultGroup(title, found) {
  const links = (start, end) => found.slice(start, end).map(([text, target]) => link(target, { class: "mono clip" }, text.slice(0, 300)));
  const more = (start) => start < found.length && h("button", { onclick: ({ target }) => {
    const next = links(start, start + MOST_MATCHES);
    target.after(...next, more(start + MOST_MATCHES) || "");
    next[0].focus();
    target.remove();
  } }, `Show ${Math.min(MOST_MATCHES, found.length - start)} more`);
  return [h("h3", null, `${title} (${found.length})`), links(0, MATCHES), more(MATCHES)];
}

function startSearch() {
  const [finder, input, results] = ["finder", "search", "results"].map((id) => document.getElementById(id));
  let updated;
  async function update() {
    const typed = input.value;
    const groups = typed.trim() ? await matches(typed.trim().toLowerCase()) : null;
    if (input.value !== typed) return;
    results.hidden = !groups;
    fill(results, groups?.length === 0 && h("p", null, "Nothing matches."), groups?.map((group) => resultGroup(...group)));
  }
  for (const name of ["input", "focus"]) input.addEventListener(name, () => (updated = update()));
  finder.addEventListener("keydown", async (event) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by) event.preventDefault();
    await updated;
    const stops = [input, ...results.querySelectorAll("a, button")];
    if (by) stops[stops.indexOf(event.target) + by]?.focus();
    if (event.key === "Enter" && event.target === input) stops[1]?.click();
  });
  document.addEventListener("click", ({ target }) => target.matches("#search, #results button") || (results.hidden = true), true);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") results.hidden = true;
    if (event.key === "/" && !event.target.matches("input")) {
      event.preventDefault();
      input.select();
    }
  });
}
