// Start-up, and drawing the view that the address names.

const VIEWS = { summary, kernels, explore, diagrams };
let renders = 0;

async function render() {
  const [state, number] = [readState(), ++renders];
  const isCurrent = () => number === renders;
  const view = document.getElementById(`view-${state.view}`);
  document.body.ariaBusy = "true";
  const selection = ["explore", "diagrams"].includes(state.view) && (await selectionOf(state));
  if (!isCurrent()) return;
  const hadFocus = document.activeElement !== document.body;
  for (const name of Object.keys(VIEWS)) document.getElementById(`view-${name}`).hidden = name !== state.view;
  refill(document.querySelector("nav"), Object.entries(VIEW_TITLES).map(([name, title]) =>
    link({ ...state, view: name }, { "data-key": name, "aria-current": String(name === state.view) }, title)));
  await VIEWS[state.view].draw(view, state, selection, isCurrent);
  // What was chosen may be gone or hidden now. The keyboard then goes on from the view's start.
  if (hadFocus && (document.activeElement === document.body || !document.activeElement.checkVisibility())) view.focus({ preventScroll: true });
  if (isCurrent()) document.body.ariaBusy = "false";
}

const VIEW_TITLES = { summary: "Summary", kernels: "Kernels", explore: "Source ↔ code", diagrams: "Diagrams" };

async function start() {
  trace = await unpack("trace");
  trace.events = events();
  trace.callsAtLine = new Map();
  let count = 0;
  for (const graph of trace.graphs) {
    graph.calls = graph.callLines.map((lines) => {
      lines.forEach(([file, line]) => push(trace.callsAtLine, `${file}:${line}`, count));
      return count++;
    });
  }
  addEventListener("hashchange", render);
  startSearch();
  await render();
  document.body.dataset.ready = "true";
}

start().catch((error) => fill(document.querySelector("main"), h("p", { class: "note" }, `This report could not be opened: ${error}`)));
