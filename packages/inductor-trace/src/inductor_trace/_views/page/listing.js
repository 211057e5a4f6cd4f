// A pane of numbered lines. Only the rows in sight exist, so a file of any length opens at once.

const ROW = 18;
const LONGEST_ROW = 2000;
const KEYWORDS = "def class return if elif else for while with as in not and or is import from del lambda None True False extern void const auto float static";
const TOKENS = new RegExp(
  String.raw`(#(?!pragma|include).*|^\s*//.*)|("[^"]*"|'[^']*')|\b(${KEYWORDS.replaceAll(" ", "|")})\b|\b(\d[\d.]*(?:e-?\d+)?L?)\b`, "g");

function coloured(text) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = ["comment", "string", "keyword", "number"][match.slice(1).findIndex(Boolean)];
    parts.push(text.slice(done, match.index), h("span", { class: `t-${kind}` }, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, text.slice(done)];
}

class Listing {
  constructor(id, title, subject, onLine) {
    this.lines = [];
    this.marks = new Map();
    this.stops = [];
    this.rows = h("div", { class: "rows" });
    this.missing = h("p", { class: "dim" });
    this.scroller = h("div", { class: "listing", tabindex: 0, onscroll: () => this.draw() }, this.missing, this.rows);
    this.position = h("span", { class: "dim position" });
    this.rows.addEventListener("click", (event) => {
      const row = event.target.closest(".row.live");
      if (row && getSelection().isCollapsed) onLine(+row.dataset.line);
    });
    const step = (by, sign, label) => h("button", { "aria-label": label, title: label, onclick: () => this.step(by) }, sign);
    this.element = h("div", { class: "card pane", id },
      h("div", { class: "tools" }, h("b", null, title), subject, this.position,
        step(-1, "↑", "Previous highlight"), step(1, "↓", "Next highlight")),
      this.scroller);
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  // `isLive(line)` says whether a click leads anywhere, and `heat(line)` labels the gutter.
  setText(lines, isLive, heat) {
    Object.assign(this, { isLive, heat });
    this.missing.hidden = Boolean(lines);
    this.missing.textContent = "This file is not in the trace.";
    if (lines === this.lines) return;
    this.lines = lines ?? [];
    const longest = this.lines.reduce((most, line) => Math.max(most, line.length), 0);
    this.rows.style.height = `${this.lines.length * ROW}px`;
    this.rows.style.width = `${Math.min(longest, LONGEST_ROW) + 14}ch`;
    this.scroller.scrollTo(0, 0);
  }

  // The arrows visit `main` in the order given, then the start of each run of `others`.
  mark(main, others, scroll = true) {
    this.marks = new Map([...others.map((line) => [line, "hit"]), ...main.map((line) => [line, "main"])]);
    const starts = others.filter((line) => !this.marks.has(line - 1)).sort((a, b) => a - b);
    this.stops = [...new Set([...main, ...starts])];
    this.stop = 0;
    this.step(0, scroll);
  }

  step(by, scroll = true) {
    const count = this.stops.length;
    this.stop = (this.stop + by + count) % count || 0;
    this.position.textContent = count ? `${this.stop + 1}/${count}` : "";
    if (count && scroll) this.scroller.scrollTop = this.stops[this.stop] * ROW - this.scroller.clientHeight / 2.5;
    this.draw();
  }

  draw() {
    const first = Math.max(1, Math.floor(this.scroller.scrollTop / ROW) - 8);
    const last = Math.min(this.lines.length, first + Math.ceil(this.scroller.clientHeight / ROW) + 16);
    const rows = [];
    for (let line = first; line <= last; line++) {
      const classes = ["row", this.isLive(line) && "live", this.marks.get(line)].filter(Boolean);
      const heat = this.heat?.(line);
      rows.push(h("div", { class: classes.join(" "), "data-line": line, style: `top:${(line - 1) * ROW}px` },
        h("span", { class: "gutter" }, heat && h("span", { class: "heat" }, heat), line),
        coloured(this.lines[line - 1].slice(0, LONGEST_ROW))));
    }
    fill(this.rows, rows);
  }
}
