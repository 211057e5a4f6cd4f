// A graph's printed nodes and generated code, and which of their lines belong to which call.

// The line of each node. A subgraph is printed as a nested class, and its nodes are named after it.
function nodeLines(lines, origins) {
  const found = new Map();
  const scopes = [];
  lines.forEach((text, index) => {
    const nested = text.match(/^( +)class (\S+)\(/);
    if (nested) scopes.splice(nested[1].length / 4 - 1, Infinity, nested[2]);
    const name = [...scopes, text.match(/^ +(\w+)(?::| = )/)?.[1]].join(".");
    if (Object.hasOwn(origins, name)) found.set(name, index + 1);
  });
  return found;
}

// A kernel is a string, a C++ function, or from torch 2.16 a Python function of the wrapper's file.
const DEFINITIONS = [
  { first: /^(\w+) = async_compile\.\w+\(.*'''/, last: /^'''/ },
  { first: /^extern "C"\s+void\s+(\w+)\(.*[^;]$/, last: /^}/ },
  { first: /^def (triton_\w+)\(/, after: /^[^\s)]/ },
];

// The lines that define each generated kernel.
function kernelLines(lines) {
  const found = new Map();
  let name, form;
  lines.forEach((text, index) => {
    if (name && form.after?.test(text)) name = null;
    const opened = !name && DEFINITIONS.find(({ first }) => first.test(text));
    if (opened) [name, form] = [text.match(opened.first)[1], opened];
    if (name) push(found, name, index + 1);
    if (name && !opened && form.last?.test(text)) name = null;
  });
  return found;
}

// A pane is narrow, so the operator goes first, and the type and bookkeeping last or not at all.
function compactNode(text) {
  return text
    .replace(/^ {8}/, "")
    .replace(/# File: .*[/\\](\S+:\d+) in \S+, code:/, "# $1 ")
    .replace(/; {2}[\w =]+ = None$/, "")
    .replace(/^(\s*\w+): "([^"]*)" = (.*)/, "$1 = $3  # $2")
    .replace(/torch\.ops\.([\w.]+?)(\.default)?\(/, "$1(");
}

const halfIndent = (text) => text.replace(/^ +/, (spaces) => spaces.slice(spaces.length / 2));

const loadedGraphs = new Map();

async function loadGraph(index) {
  const data = await unpack(`graph-${index}`);
  if (!loadedGraphs.has(index)) {
    const [graphText, codeText] = [data.graph?.split("\n"), data.code?.split("\n")];
    const lineOfNode = nodeLines(graphText ?? [], data.origins);
    const linesOfKernel = kernelLines(codeText ?? []);
    const [callsAtLine, callsOfNode] = [new Map(), new Map()];
    trace.graphs[index].calls.forEach((call, local) => {
      push(callsAtLine, trace.calls[call].codeLine, call);
      data.calls[local].forEach((node) => push(callsOfNode, node, call));
    });
    for (const [kernel, lines] of linesOfKernel) {
      const calls = trace.graphs[index].calls.filter((call) => trace.calls[call].kernel === kernel);
      if (calls.length) lines.forEach((line) => callsAtLine.set(line, calls));
    }
    const nodeAtLine = new Map([...lineOfNode].map(([node, line]) => [line, node]));
    // Ends with the node's own line.
    const stackOf = (node) => (data.origins[node] ?? []).toReversed().flatMap((origin) => data.stacks[origin]);
    loadedGraphs.set(index, { ...data, graphText: graphText?.map(compactNode), codeText: codeText?.map(halfIndent), lineOfNode, nodeAtLine, linesOfKernel, callsAtLine, callsOfNode, stackOf });
  }
  return loadedGraphs.get(index);
}
