// What `select` in the address means: {graph, calls, call, data}, and the `line`, `node` or `text` that was chosen.
// `calls` may span graphs, and `call` is the one that is shown.

const byCost = (calls) => calls.toSorted((a, b) => trace.calls[b].cost - trace.calls[a].cost);
const callsAt = (file, line) => byCost(trace.callsAtLine.get(`${file}:${line}`) ?? []);

// Each gives nothing if the trace has no such thing. Those whose first word is a graph also get its data.
const SELECTORS = {
  call: (call) => indexIn(trace.calls, call) != null && { calls: [+call] },
  kernel: (kernel) => trace.kernels[indexIn(trace.kernels, kernel)],
  module: (...path) => [...trace.modules, ...trace.layers].find((row) => row.key === path.join(":")),
  line(file, line, graph) {
    const calls = callsAt(file, line);
    return indexIn(trace.files, file) != null && +line > 0 && { calls, line: [+file, +line], call: calls.find((call) => trace.calls[call].graph === +graph), graph: indexIn(trace.graphs, graph) };
  },
};
const GRAPH_SELECTORS = {
  graph: (graph) => ({ calls: byCost(graph.calls).slice(0, 1) }),
  pair: (graph, data, first, second) => ({ calls: [first, second].map((local) => graph.calls[indexIn(graph.calls, local)]).filter((call) => call != null) }),
  node: (graph, data, node) => Object.hasOwn(data.origins, node) && { calls: data.callsOfNode.get(node) ?? [], node },
  fx: (graph, data, line) => ({ calls: [], text: ["fx", +line] }),
  code: (graph, data, line) => ({ calls: data.callsAtLine.get(+line) ?? [], text: ["code", +line] }),
  step(graph, data, index) {
    const [local, source] = data.steps[indexIn(data.steps, index)] ?? [];
    return local != null && { calls: [graph.calls[local]], line: source && [source.file, source.line], step: +index };
  },
};

async function find(kind, ...words) {
  if (Object.hasOwn(SELECTORS, kind)) return SELECTORS[kind](...words);
  const graph = indexIn(trace.graphs, words[0]);
  if (!Object.hasOwn(GRAPH_SELECTORS, kind) || graph == null) return null;
  const found = GRAPH_SELECTORS[kind](trace.graphs[graph], await loadGraph(graph), ...words.slice(1));
  return found && { ...found, graph };
}

async function selectionOf(state) {
  const found = (await find(...(state.select ?? "").split(":"))) || { calls: byCost([...trace.calls.keys()]).slice(0, 1) };
  const calls = [...new Set(found.calls)];
  const call = calls.includes(indexIn(trace.calls, state.call)) ? +state.call : found.call ?? calls[0];
  const graph = trace.calls[call]?.graph ?? found.graph ?? 0;
  const { line, node, text, step } = found;
  return { calls, call, graph, line, node, text, step, data: trace.graphs.length ? await loadGraph(graph) : null };
}

const nodesOf = ({ data, graph }, call) => (trace.calls[call]?.graph === graph ? data.calls[call - trace.graphs[graph].calls[0]] : []);

// The selected nodes of the graph that is shown: those of the current call, and all others.
function selectedNodes(selection) {
  const { data, calls, call, line, node } = selection;
  if (!data) return [[], []];
  if (node) return [[node], nodesOf(selection, call)];
  if (!line) return [nodesOf(selection, call), calls.flatMap((other) => nodesOf(selection, other))];
  const atLine = (name) => data.stackOf(name).some(([file, number]) => file === line[0] && number === line[1]);
  return [nodesOf(selection, call).filter(atLine), Object.keys(data.origins).filter(atLine)];
}
