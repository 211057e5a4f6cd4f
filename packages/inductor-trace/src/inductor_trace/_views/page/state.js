// The page's one state, which is its address: `#view?name=value&…`. Every view is drawn from it.
//
//   select, call, file    what is selected (see selection.js), which of its calls is shown, and the source file
//   group, filter         the table of kernels
//   sort.ID, rows.ID      a table's order, and how many of its rows are shown
//   diagram, part, zoom   the diagram

function readState() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: Object.hasOwn(VIEWS, view) ? view : "summary" };
}

function address({ view, ...values }) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return `#${view}${given.length ? "?" : ""}${new URLSearchParams(given).toString().replaceAll("%3A", ":")}`;
}

// A change is a step for the Back button, unless it is one of many in a row, such as a typed letter.
function go(changes, { replace } = {}) {
  const reset = "select" in changes && { call: null, file: null, part: null };
  const next = address({ ...readState(), ...reset, ...changes });
  if (next !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", next);
  return render();
}

function link(changes, attributes, ...children) {
  const onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return h("a", { href: address({ view: readState().view, ...changes }), onclick, ...attributes }, children);
}

// An index from the address, or null if it is none of `list`'s.
const indexIn = (list, text) => (/^\d+$/.test(text ?? "") && +text < list.length ? +text : null);
const selecting = (...words) => ({ view: "explore", select: words.join(":") });

function placeLink(file, line, graph) {
  if (!trace.files[file] || !line) return dim("no source line");
  const name = clipped(placeName(file, line), `:${line}`.length);
  name.title = `${trace.files[file].path}:${line}`;
  return link(selecting("line", file, line, ...(graph == null ? [] : [graph])), { class: "place" }, name);
}

function sourceLink(source, graph) {
  if (!source) return dim("no source line");
  const title = "The compiler kept no line for this work; this is the line of a neighbouring node";
  return h("span", { class: "ends" }, placeLink(source.file, source.line, graph), source.inferred && h("span", { title }, "~"));
}

function graphChooser(current) {
  const options = trace.graphs.map((graph, index) =>
    h("option", { value: index, selected: index === current },
      `${graph.id} (${graph.failed ? "failed" : counted(graph.calls.length, "call")}${graph.ranks ? `; ${graph.ranks}` : ""})`));
  return options.length > 0 && h("select", { "aria-label": "Graph", "data-key": "graph", onchange: (event) => go({ select: `graph:${event.target.value}` }) }, options);
}

// It stays focusable where it leads nowhere, since a disabled button would drop the keyboard's focus.
function button(text, changes, { label, pressed, replace } = {}) {
  return h("button", {
    "data-key": label ?? text, "aria-label": label, title: label, "aria-pressed": pressed == null ? null : String(pressed),
    "aria-disabled": !changes && "true", onclick: () => changes && go(changes, { replace }),
  }, text);
}
