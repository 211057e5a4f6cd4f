// The summary's cards for the whole run's time and for memory.

const PHASE_TONES = { forward: 0, backward: 1, optimizer: 2, compile: 5 };
const PART_TONES = { kernels: 0, overhead: 1, optimizer: 2, model: 3, data: 4, other: 5 };
const ROLE_TONES = { "saved for backward": 0, gradient: 1, "optimizer state": 2, weight: 3, temporary: 4 };

const toneKey = (tone, text) => h("span", { class: `tag tone-${tone}` }, `■ ${text}`);
const lineTarget = (place) => place?.file && place.line && selecting("line", fileIndex(place.file), place.line);

// One bar that is cut into pieces, each {share, tone, text, target}. The table below it has the same links.
function stackedBar(pieces) {
  return h("div", { class: "stacked" }, pieces.map(({ share, tone, text, target }) => {
    const attributes = { class: `tone-${tone}`, style: `flex-grow:${1e4 * share}`, title: text };
    const label = share > 0.07 && h("span", { class: "clip" }, text);
    return target ? link(target, { ...attributes, tabindex: -1 }, label) : h("span", attributes, label);
  }));
}

function runTimeCard() {
  const run = trace.runTime;
  if (!run) return false;
  const pieces = run.parts.map(({ part, name, share, line }) => ({
    share, tone: PART_TONES[part], text: `${name} ${percent(share)}`, target: part === "kernels" ? { view: "kernels" } : lineTarget(line),
  }));
  return wide(card("Time", run.whole, stackedBar(pieces), table("time", [
    { title: "Part", width: "190px", value: (row) => row.name, show: (row) => toneKey(PART_TONES[row.part], row.name) },
    { title: "Share", help: "Of the running time", width: "64px", number: true, value: (row) => row.share, show: (row) => percent(row.share) },
    run.step && { title: "Of a step", help: "That share of the median step", width: "84px", number: true, value: (row) => row.share, show: (row) => duration(row.share * run.step) },
    { title: "In all", width: "76px", number: true, value: (row) => row.time, show: (row) => duration(row.time) },
    { title: "Its largest line", value: (row) => row.line?.time_us, show: (row) => row.line && [dim(`${duration(row.line.time_us)} `), eventPlace(row.line)] },
  ].filter(Boolean), run.parts), run.notes.map((note) => h("p", { class: "remark" }, note))));
}

// A sample is [microseconds, bytes, phase], and holds until the next one.
function memoryCurve({ step, bytes, place }) {
  const end = step.at(-1)[0] || 1;
  const columns = step.map(([time, level, phase], index) => h("i", {
    class: `tone-${PHASE_TONES[phase]}`, title: `${size(level)} after ${duration(time)}, ${phase}`,
    style: `left:${(100 * time) / end}%;width:${(100 * ((step[index + 1]?.[0] ?? end) - time)) / end}%;height:${(100 * level) / (bytes || 1)}%`,
  }));
  const at = (100 * step.reduce((high, sample) => (sample[1] > high[1] ? sample : high))[0]) / end;
  const peak = h("div", { class: at < 50 ? "peak" : "peak late", style: at < 50 ? `left:${at}%` : `right:${100 - at}%` },
    h("b", null, `peak ${size(bytes)}`), " ", place.file && placeLink(fileIndex(place.file), place.line));
  const phases = [...new Set(step.map((sample) => sample[2]))].map((phase) => toneKey(PHASE_TONES[phase], phase));
  return [h("div", { class: "curve" }, h("div", null, columns), peak),
    h("div", { class: "tools remark" }, dim(`The step that has the peak, over ${duration(end)}. The height starts at zero.`), phases)];
}

function memoryCard() {
  const memory = trace.memory;
  if (!memory) return false;
  const pieces = memory.lines.toSorted((a, b) => ROLE_TONES[a.role] - ROLE_TONES[b.role]).map((row) => ({
    share: row.bytes / memory.bytes, tone: ROLE_TONES[row.role], target: lineTarget(row),
    text: `${size(row.bytes)} ${row.file ? placeName(fileIndex(row.file), row.line) : row.role}`,
  }));
  return wide(card("Memory", `peak ${memory.peak}`, memory.step.length > 1 && memoryCurve(memory),
    h("p", { class: "remark" }, `At the peak: ${memory.roles}`), stackedBar(pieces), table("memory", [
      { title: "Kind", width: "190px", value: (row) => row.role, show: (row) => toneKey(ROLE_TONES[row.role], row.role) },
      { title: "Share", width: "64px", number: true, value: (row) => row.bytes, show: (row) => percent(row.bytes / memory.bytes) },
      { title: "Size", width: "84px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) },
      { title: "Tensors", width: "76px", number: true, value: (row) => row.tensors },
      { title: "Largest", width: "76px", number: true, value: (row) => row.largest, show: (row) => size(row.largest) },
      { title: "Made by", value: (row) => row.file, show: (row) => eventPlace(row) || dim("no source line") },
    ], memory.lines, { limit: TOP_ROWS })));
}
