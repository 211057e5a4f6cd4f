// Each timed call by its arithmetic for each byte and its speed, under the device's two measured peaks.

function rooflineCard() {
  const device = trace.calls[byCost([...trace.calls.keys()])[0]]?.device ?? "";
  const peaks = trace.peaks[device];
  const timed = [...trace.calls.keys()].filter((index) => trace.calls[index].time && (trace.calls[index].device ?? "") === device);
  const shown = byCost(timed.filter((index) => trace.calls[index].gflops && trace.calls[index].bytes));
  if (!shown.length) return false;

  const [width, height] = [1100, 250];
  const intensity = (call) => call.flops / call.bytes;
  const ridge = peaks && peaks.gflops_per_s / peaks.gb_per_s;
  // A logarithmic axis of at most `most` powers of ten. Lower values stand at its start.
  function axis(value, peak, most, length) {
    const powers = [...shown.map((index) => value(trace.calls[index])), ...(peak ? [peak] : [])].map(Math.log10).sort((a, b) => a - b);
    const end = Math.ceil(powers.at(-1) + 0.1);
    const start = Math.max(end - most, Math.floor(powers[0] - 0.1));
    const ticks = Array.from({ length: end - start + 1 }, (_, step) => +(10 ** (start + step)).toPrecision(1));
    return { ticks, at: (number) => (length * Math.max(0, Math.log10(number) - start)) / (end - start) };
  }
  const [across, up] = [axis(intensity, ridge, 6, width), axis((call) => call.gflops, peaks?.gflops_per_s, 5, height)];
  const [x, y] = [across.at, (number) => height - up.at(number)];

  const dots = shown.map((index) => {
    const call = trace.calls[index];
    const label = `${call.kernel}, ${moduleOf(call)}: ${percent(call.cost / trace.whole)} of kernel time, ${rate(call.gflops)} GFLOP/s, ${rate(call.gb)} GB/s`;
    return h("circle", { class: call.bound ?? "unknown", role: "link", cx: x(intensity(call)), cy: y(call.gflops),
      r: 2.5 + 22 * Math.sqrt(call.cost / trace.whole), onclick: () => go(selecting("call", index)) }, h("title", null, label));
  });
  const foot = peaks && Math.max(across.ticks[0], up.ticks[0] / peaks.gb_per_s);
  const roof = peaks && [
    h("path", { class: "roof", d: `M${x(foot)} ${y(foot * peaks.gb_per_s)}L${x(ridge)} ${y(peaks.gflops_per_s)}H${width}` }),
    h("text", { x: x(ridge) - 8, y: y(peaks.gflops_per_s) - 8, "text-anchor": "end" }, `peaks: ${rate(peaks.gb_per_s)} GB/s, ${rate(peaks.gflops_per_s)} GFLOP/s`),
  ];
  const plot = h("svg", { id: "roofline", class: "plot", viewBox: `-60 -22 ${width + 90} ${height + 62}`, role: "group", "aria-label": "Roofline" },
    across.ticks.map((tick) => [h("path", { class: "grid", d: `M${x(tick)} 0V${height}` }), h("text", { x: x(tick), y: height + 17, "text-anchor": "middle" }, tick)]),
    up.ticks.map((tick) => [h("path", { class: "grid", d: `M0 ${y(tick)}H${width}` }), h("text", { x: -8, y: y(tick) + 4, "text-anchor": "end" }, tick)]),
    h("text", { x: width / 2, y: height + 35, "text-anchor": "middle" }, "FLOPs for each byte moved"),
    h("text", { x: -58, y: -11 }, "GFLOP/s"),
    roof, dots);
  const left = timed.length - shown.length;
  return wide(card("Roofline", `a dot is a call on ${device || "the device"}, and grows with its time`, roving(plot, dots),
    h("div", { class: "tools remark" }, [...new Set(shown.map((index) => trace.calls[index].bound ?? "unknown"))].sort().map(boundTag),
      dim(peaks ? "A call above the roof had its data in a cache, or a faster dtype than float32." : "The device's peaks were not measured.",
        left > 0 && ` Not shown: ${counted(left, "call")} with no known FLOPs.`))));
}
