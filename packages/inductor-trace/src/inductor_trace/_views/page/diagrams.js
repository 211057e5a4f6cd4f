// The diagrams, one part at a time. A node or a kernel opens in the linked panes.

const DIAGRAMS = { graph_diagram: "Scheduler", orig_fx_graph_diagram: "FX graph by kernel" };
const SVG_TAGS = new Set(["svg", "g", "a", "path", "polygon", "polyline", "ellipse", "text"]);
const ZOOM_STEP = 1.3;
const MOST_ZOOM_STEPS = 8;

// The file may come from someone else's folder, so only shapes and text are kept of it.
function safeSvg(text) {
  const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  for (const element of [svg, ...svg.querySelectorAll("*")]) {
    if (!SVG_TAGS.has(element.localName)) element.remove();
    for (const { name } of [...element.attributes]) if (/^on|href$/i.test(name)) element.removeAttribute(name);
  }
  return svg.localName === "svg" ? document.importNode(svg, true) : h("p", null, "This diagram is damaged.");
}

// A shape's id is `call-CALL`, and `call-CALL-N` for the N-th step or FX node.
function shapeTarget(shape, diagram, { graph, data }) {
  const [, local, number] = shape.id.split("-");
  const call = trace.graphs[graph].calls[+local];
  if (number == null) return selecting("call", call);
  return diagram === "graph_diagram" ? selecting("step", graph, number) : { ...selecting("node", graph, data.nodes[+number]?.[0]), call };
}

function whyNoDiagram(diagram, graph) {
  if (!graph) return "No graph reached Inductor, so there is nothing to draw.";
  if (!graph.calls.length) return graph.failed ? "This graph failed to compile, so it has no kernels to draw." : "This graph has no kernels to draw.";
  if (trace.imported && diagram === "graph_diagram") return `The scheduler's graph is ${NOT_RECORDED} in a log.`;
  return "This diagram was left out; inductor-trace report draws it.";
}

const diagrams = {
  async draw(view, state, selection, isCurrent) {
    const graph = trace.graphs[selection.graph];
    const diagram = Object.hasOwn(DIAGRAMS, state.diagram) ? state.diagram : trace.drawings[0]?.diagram;
    const parts = trace.drawings.filter((drawing) => drawing.graph === selection.graph && drawing.diagram === diagram);
    const local = selection.call - graph?.calls[0];
    const part = indexIn(parts, state.part) ?? Math.max(0, parts.findIndex((part) => part.calls.includes(local)));
    const zoom = Math.max(-MOST_ZOOM_STEPS, Math.min(MOST_ZOOM_STEPS, +state.zoom || 0));
    const drawing = parts[part];
    const text = drawing && !drawing.problem && (await unpack(`drawing-${trace.drawings.indexOf(drawing)}`));
    if (!isCurrent()) return;

    const names = parts.map(({ calls, number }, index) => {
      const module = trace.calls[graph.calls[calls[calls.length >> 1]]]?.sources[0]?.module;
      return h("option", { value: index, selected: index === part }, `Part ${number} of ${parts.length}${module ? `, around ${module}` : ""}`);
    });
    const tools = graph && h("div", { class: "tools" }, graphChooser(selection.graph),
      Object.entries(DIAGRAMS).map(([key, name]) => button(name, { diagram: key, part: null }, { pressed: key === diagram })),
      parts.length > 1 && [
        button("←", part > 0 && { part: part - 1 }, { label: "Previous part" }),
        h("select", { "aria-label": "Part", "data-key": "part", onchange: (event) => go({ part: event.target.value }) }, names),
        button("→", part + 1 < parts.length && { part: part + 1 }, { label: "Next part" }),
      ],
      button("−", { zoom: zoom - 1 }, { label: "Zoom out", replace: true }),
      button("+", { zoom: zoom + 1 }, { label: "Zoom in", replace: true }),
      diagram === "graph_diagram"
        ? Object.entries(trace.legend).map(([kind, colour]) => h("span", { class: "key", style: colour ? `background:${colour}` : "border-style:dashed" }, kind))
        : dim("Views and inputs are left out."));
    const picture = text ? safeSvg(text) : h("p", null, drawing?.problem ?? whyNoDiagram(diagram, graph));
    const subject = [trace.drawings.indexOf(drawing), state.select, state.call].join();
    const canvas = h("div", { id: "drawing", class: "card", "data-subject": subject }, picture);
    const old = view.querySelector("#drawing");
    const centre = old?.dataset.subject === subject && old.scrollHeight > 0
      && [(old.scrollLeft + old.clientWidth / 2) / old.scrollWidth, (old.scrollTop + old.clientHeight / 2) / old.scrollHeight];
    refill(view, tools, canvas);

    const box = picture.viewBox?.baseVal;
    if (box) {
      const scale = ZOOM_STEP ** zoom * Math.max(0.8, Math.min(1.15, (canvas.clientWidth - 50) / box.width));
      Object.assign(picture.style, { width: `${box.width * scale}px`, height: `${box.height * scale}px` });
    }
    const shapes = [...picture.querySelectorAll('[id^="call-"]')];
    const chosen = shapes.filter((shape) => +shape.id.split("-")[1] === local);
    const exact = chosen.find((shape) => shapeTarget(shape, diagram, selection).select === state.select) ?? chosen[0];
    chosen.forEach((shape) => shape.classList.add("chosen"));
    for (const shape of shapes) {
      shape.setAttribute("role", "link");
      shape.addEventListener("click", () => go(shapeTarget(shape, diagram, selection)));
    }
    roving(canvas, shapes, exact);
    if (centre) canvas.scrollTo(centre[0] * canvas.scrollWidth - canvas.clientWidth / 2, centre[1] * canvas.scrollHeight - canvas.clientHeight / 2);
    else exact?.scrollIntoView({ block: "center", inline: "center" });
  },
};
