// The summary's cards for the whole run's time and for memory.

const PHASE_COLOURS = { forward: "var(--compute)", backward: "var(--memory)", optimizer: "var(--step)", compile: "var(--overhead)" };

function runTimeCard() {
  const run = trace.runTime;
  return run && wide(card("Time", run.whole, table([
    { title: "Share", help: "Of the running time", width: "180px", value: (row) => row.share, show: (row) => bar(row.share, run.parts[0].share) },
    { title: "Time", width: "76px", number: true, value: (row) => row.time, show: (row) => duration(row.time) },
    { title: "Part", width: "170px", value: (row) => row.name },
    { title: "Its largest line", value: (row) => row.line?.time_us, show: (row) => row.line && [dim(`${duration(row.line.time_us)} `), eventPlace(row.line)] },
  ], run.parts), run.notes.map((note) => h("p", { class: "remark" }, note))));
}

// A sample is [microseconds, bytes, phase], and holds until the next one.
function memoryCurve({ step, bytes }) {
  const end = step.at(-1)[0] || 1;
  const columns = step.map(([time, level, phase], index) => h("i", {
    title: `${size(level)} after ${duration(time)}, ${phase}`,
    style: `left:${(100 * time) / end}%;width:${(100 * ((step[index + 1]?.[0] ?? end) - time)) / end}%;height:${(100 * level) / (bytes || 1)}%;background:${PHASE_COLOURS[phase]}`,
  }));
  const keys = [...new Set(step.map((sample) => sample[2]))].map((phase) => h("span", { class: "tag", style: `--tone:${PHASE_COLOURS[phase]}` }, `■ ${phase}`));
  return [h("div", { class: "curve" }, columns), h("div", { class: "tools remark" }, dim("Memory over the step that has the peak, from zero"), keys)];
}

function memoryCard() {
  const memory = trace.memory;
  return memory && wide(card("Memory", `peak ${memory.peak}`, memory.step.length > 1 && memoryCurve(memory), h("p", { class: "remark" }, `At the peak: ${memory.roles}`), table([
    { title: "Share", width: "180px", value: (row) => row.bytes, show: (row) => bar(row.bytes / memory.bytes, memory.lines[0].bytes / memory.bytes) },
    { title: "Size", width: "76px", number: true, value: (row) => row.bytes, show: (row) => size(row.bytes) },
    { title: "Kind", width: "170px", value: (row) => row.role },
    { title: "Tensors", width: "70px", number: true, value: (row) => row.tensors },
    { title: "Largest", width: "76px", number: true, value: (row) => row.largest, show: (row) => size(row.largest) },
    { title: "Made by", value: (row) => row.file, show: (row) => eventPlace(row) || dim("no source line") },
  ], memory.lines, { limit: TOP_ROWS })));
}
