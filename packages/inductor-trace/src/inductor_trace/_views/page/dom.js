"use strict";
// What every view uses. Text reaches the page only through text nodes, never as markup.

let trace;

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(9).filter((child) => child != null && child !== false));
}

const unpacked = new Map();

function unpack(name) {
  if (!unpacked.has(name)) {
    const text = atob(document.getElementById(`data-${name}`).textContent);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(name, new Response(stream).json());
  }
  return unpacked.get(name);
}

function scaled(value, units) {
  if (value == null) return "";
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(value || 1) / 3)));
  const shown = value / 1000 ** power;
  const digits = shown >= 100 || Number.isInteger(value) && !power ? 0 : shown >= 10 ? 1 : 2;
  return `${shown.toFixed(digits)} ${units[power]}`.trim();
}

const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const amount = (count) => scaled(count, ["", "k", "M", "G", "T"]);
const rate = (value) => (value == null ? "" : value.toFixed(value >= 100 ? 0 : 1));
const cost = (value) => (trace.timed ? duration(value) : trace.unit === "bytes moved" ? size(value) : String(+value.toFixed(1)));
const NOT_RECORDED = "not recorded";
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const sourceText = (file, line) => trace.files[file]?.lines?.[line - 1]?.trim() ?? "";
const placeName = (file, line) => `${trace.files[file]?.name ?? "?"}:${line}`;
const fileIndex = (path) => trace.files.findIndex((file) => file.path === path);
const dim = (...children) => h("span", { class: "dim" }, children);
const boundTag = (bound) => bound && h("span", { class: `tag ${bound}` }, bound);

function action(run) {
  return (event) => {
    event.preventDefault();
    event.stopPropagation();
    run();
  };
}

function placeLink(file, line, graph) {
  if (!trace.files[file] || !line) return dim("no source line");
  const title = `${trace.files[file].path}:${line}`;
  const onclick = action(() => explore.selectLine(file, line, graph));
  return h("a", { href: "#explore", class: "mono", title, onclick }, placeName(file, line));
}

function sourceLink(source, graph) {
  if (!source) return dim("no source line");
  const title = "The compiler kept no line for this work; this is the line of a neighbouring node";
  return [placeLink(source.file, source.line, graph), source.inferred && h("span", { title }, "~")];
}

// The end of a long name is what distinguishes it, so the middle is cut.
function kernelName(name) {
  const cut = Math.max(0, name.length - 6);
  return h("span", { class: "mono", title: name, style: "display:flex" },
    h("span", { class: "clip" }, name.slice(0, cut)), name.slice(cut));
}

function bar(share, most, bound) {
  return h("div", { class: `bar ${bound ?? ""}` }, h("span", null, percent(share)),
    h("div", null, h("i", { style: `width:${(100 * share) / (most || 1)}%` })));
}

function card(title, remark, ...children) {
  return h("div", { class: "card" }, h("h2", null, title, h("small", null, remark)), children);
}

function wide(element) {
  element.classList.add("wide");
  return element;
}

const FIRST_ROWS = 200;

// A column is {title, width, value, show, number, wrap}; a click on its title sorts by `value`.
function table(columns, rows, { open, limit = FIRST_ROWS, current, bare } = {}) {
  rows = [...rows];
  const body = h("tbody");
  const more = h("a", { href: "#", onclick: action(() => draw((limit += FIRST_ROWS * 5))) });
  const titles = columns.map((column) =>
    h("th", {
      class: column.number && "number", title: column.help, tabindex: 0,
      onclick: (event) => sort(column, event.currentTarget),
      onkeydown: (event) => event.key === "Enter" && sort(column, event.currentTarget),
    }, column.title));

  function sort(column, title) {
    const before = title.getAttribute("aria-sort");
    const numeric = rows.some((row) => typeof column.value(row) === "number");
    const down = before ? before === "ascending" : numeric;
    titles.forEach((other) => other.removeAttribute("aria-sort"));
    title.setAttribute("aria-sort", down ? "descending" : "ascending");
    const texts = new Intl.Collator(undefined, { numeric: true });
    rows.sort((one, other) => {
      const [a, b] = [column.value(one), column.value(other)];
      if (a == null || b == null) return (a == null) - (b == null);
      return (down ? -1 : 1) * (numeric ? a - b : texts.compare(a, b));
    });
    draw();
  }

  function draw() {
    fill(body, rows.slice(0, limit).map((row) =>
      h("tr", open && {
        class: row === current ? "opens current" : "opens", tabindex: 0,
        onclick: () => open(row),
        onkeydown: (event) => event.key === "Enter" && open(row),
      }, columns.map((column) =>
        h("td", { class: column.number ? "number" : column.wrap && "wrap" },
          (column.show ?? column.value)(row))))));
    more.textContent = rows.length > limit ? `Show ${rows.length - limit} more` : "";
  }

  draw();
  const widths = columns.map(({ width }) => h("col", width && { style: `width:${width}` }));
  return [h("table", null, h("colgroup", null, widths), !bare && h("thead", null, h("tr", null, titles)), body), more];
}

function graphChooser(choose) {
  const options = trace.graphs.map((graph, index) =>
    h("option", { value: index }, `${graph.id} (${graph.failed ? "failed" : counted(graph.calls.length, "call")}${graph.ranks ? `; ${graph.ranks}` : ""})`));
  return h("select", { "aria-label": "Graph", onchange: (event) => choose(+event.target.value) }, options);
}
