// The diagrams, one part at a time. A click on a kernel opens it in the linked panes.

const DIAGRAMS = { graph_diagram: "Scheduler", orig_fx_graph_diagram: "FX graph by kernel" };
const SVG_TAGS = new Set(["svg", "g", "a", "path", "polygon", "polyline", "ellipse", "text"]);

// The file may come from someone else's folder, so only shapes and text are kept of it.
function safeSvg(text) {
  const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  for (const element of [svg, ...svg.querySelectorAll("*")]) {
    if (!SVG_TAGS.has(element.localName)) element.remove();
    for (const { name } of [...element.attributes]) if (/^on|href$/i.test(name)) element.removeAttribute(name);
  }
  return svg.localName === "svg" ? document.importNode(svg, true) : h("p", null, "This diagram is damaged.");
}

const diagrams = {
  graph: 0,
  diagram: null,
  part: 0,
  zoom: 1,

  parts() {
    return trace.drawings.filter((drawing) => drawing.graph === this.graph && drawing.diagram === this.diagram);
  },

  // Open at the call that was last selected in the linked panes.
  show() {
    this.diagram ??= trace.drawings[0]?.diagram;
    this.call = explore.selection?.call;
    this.graph = explore.selection?.graph ?? this.graph;
    return this.change({});
  },

  async change(changes) {
    Object.assign(this, changes);
    const local = this.call - trace.graphs[this.graph]?.calls[0];
    const parts = this.parts();
    if (!("part" in changes || "zoom" in changes)) this.part = Math.max(0, parts.findIndex((part) => part.calls.includes(local)));
    const drawing = parts[this.part];
    const button = (text, update, more) => h("button", { onclick: () => this.change(update), ...more }, text);
    const chooser = graphChooser((graph) => this.change({ graph }));
    chooser.value = this.graph;
    const names = parts.map((part, index) => {
      const module = trace.calls[trace.graphs[this.graph].calls[part.calls[part.calls.length >> 1]]]?.sources[0]?.module;
      return h("option", { value: index, selected: index === this.part }, `Part ${part.number} of ${parts.length}${module ? `, around ${module}` : ""}`);
    });
    const canvas = h("div", { id: "drawing", class: "card", onclick: (event) => {
      const call = event.target.closest('[id^="call-"]')?.id.split("-")[1];
      if (call) explore.selectCalls([trace.graphs[this.graph].calls[+call]]);
    } });
    fill(document.getElementById("view-diagrams"),
      h("div", { class: "tools" }, chooser,
        Object.entries(DIAGRAMS).map(([diagram, name]) => button(name, { diagram }, { "aria-pressed": String(diagram === this.diagram) })),
        parts.length > 1 && [
          button("←", { part: this.part - 1 }, { disabled: this.part === 0, "aria-label": "Previous part" }),
          h("select", { "aria-label": "Part", onchange: (event) => this.change({ part: +event.target.value }) }, names),
          button("→", { part: this.part + 1 }, { disabled: this.part === parts.length - 1, "aria-label": "Next part" }),
        ],
        button("−", { zoom: this.zoom / 1.3 }, { "aria-label": "Zoom out" }),
        button("+", { zoom: this.zoom * 1.3 }, { "aria-label": "Zoom in" }),
        this.diagram === "graph_diagram"
          ? Object.entries(trace.legend).map(([kind, colour]) => h("span", { class: "key", style: colour ? `background:${colour}` : "border-style:dashed" }, kind))
          : dim("Views and inputs are left out.")),
      canvas);
    if (!drawing || drawing.problem) return fill(canvas, h("p", null, drawing?.problem ?? (trace.imported && this.diagram === "graph_diagram" ? `The scheduler's graph is ${NOT_RECORDED} in a log.` : "This diagram was left out; inductor-trace report draws it.")));
    const svg = safeSvg(await unpack(`drawing-${trace.drawings.indexOf(drawing)}`));
    const box = svg.viewBox?.baseVal;
    if (box) {
      const scale = this.zoom * Math.max(0.8, Math.min(1.15, (canvas.clientWidth - 50) / box.width));
      Object.assign(svg.style, { width: `${box.width * scale}px`, height: `${box.height * scale}px` });
    }
    fill(canvas, svg);
    const chosen = svg.querySelectorAll(`[id="call-${local}"], [id^="call-${local}-"]`);
    chosen.forEach((element) => element.classList.add("chosen"));
    chosen[0]?.scrollIntoView({ block: "center", inline: "center" });
  },
};
