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
  constructor(id, title, subject) {
    Object.assign(this, { id, lines: [], marks: new Map(), stops: [] });
    this.rows = h("div", { class: "rows", onclick: (event) => getSelection().isCollapsed && this.choose(+event.target.closest(".row")?.dataset.line) });
    this.missing = h("p", { class: "dim" }, "This file is not in the trace.");
    this.scroller = h("div", { class: "listing", tabindex: 0, role: "listbox", "aria-label": `Lines: ${title}`,
      onscroll: () => this.draw(), onkeydown: (event) => this.press(event) }, this.missing, this.rows);
    this.position = h("span", { class: "dim position" });
    const step = (by, sign, label) => h("button", { "aria-label": label, title: label, onclick: () => this.step(by) }, sign);
    this.element = h("div", { class: "card pane", id },
      h("div", { class: "tools" }, h("b", null, title), subject, this.position,
        step(-1, "↑", "Previous highlight"), step(1, "↓", "Next highlight")),
      this.scroller);
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  // The buttons visit `main` in the order given, then the start of each run of `others`.
  // `leadsTo(line)` is the change of state that choosing a line makes, if any, and `heat(line)` labels the gutter.
  show(lines, main, others, { leadsTo, heat }) {
    Object.assign(this, { leadsTo, heat });
    this.missing.hidden = Boolean(lines);
    if (lines !== this.lines) {
      this.lines = lines ?? [];
      const longest = this.lines.reduce((most, line) => Math.max(most, line.length), 0);
      Object.assign(this.rows.style, { height: `${this.lines.length * ROW}px`, width: `${Math.min(longest, LONGEST_ROW) + 14}ch` });
      this.scroller.scrollTo(0, 0);
    }
    this.marks = new Map([...others.map((line) => [line, "hit"]), ...main.map((line) => [line, "main"])]);
    const starts = others.filter((line) => !this.marks.has(line - 1)).sort((a, b) => a - b);
    this.stops = [...new Set([...main, ...starts])];
    this.stop = 0;
    this.step(0);
  }

  step(by) {
    const count = this.stops.length;
    this.stop = (this.stop + by + count) % count || 0;
    this.position.textContent = count ? `${this.stop + 1}/${count}` : "";
    this.moveTo(this.stops[this.stop]);
  }

  isInSight(line) {
    const top = (line - 1) * ROW - this.scroller.scrollTop;
    return top > -ROW / 2 && top < this.scroller.clientHeight - ROW / 2;
  }

  // A line that is in sight stays where it is, so a pane does not move under the pointer.
  moveTo(line) {
    this.cursor = line;
    if (line && !this.isInSight(line)) this.scroller.scrollTop = line * ROW - this.scroller.clientHeight / 2.5;
    this.draw();
  }

  choose(line) {
    const changes = line && this.leadsTo(line);
    if (changes) go(changes);
  }

  // The arrow keys move to the next line that leads somewhere, and Enter chooses it.
  press(event) {
    if (event.key === "Enter") return this.choose(this.cursor);
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by) return;
    let line = (this.isInSight(this.cursor) ? this.cursor : Math.floor(this.scroller.scrollTop / ROW)) + by;
    while (this.lines[line - 1] != null && !this.leadsTo(line)) line += by;
    if (this.lines[line - 1] == null) return;
    event.preventDefault();
    this.moveTo(line);
  }

  draw() {
    const first = Math.max(1, Math.floor(this.scroller.scrollTop / ROW) - 8);
    const last = Math.min(this.lines.length, first + Math.ceil(this.scroller.clientHeight / ROW) + 16);
    const rows = [];
    for (let line = first; line <= last; line++) {
      const classes = ["row", this.leadsTo(line) && "live", this.marks.get(line), line === this.cursor && "cursor"].filter(Boolean);
      const heat = this.heat?.(line);
      rows.push(h("div", { class: classes.join(" "), id: `${this.id}-${line}`, role: "option", "data-line": line, style: `top:${(line - 1) * ROW}px` },
        h("span", { class: "gutter" }, heat && h("span", { class: "heat" }, heat), line),
        coloured(this.lines[line - 1].slice(0, LONGEST_ROW))));
    }
    fill(this.rows, rows);
    this.scroller.setAttribute("aria-activedescendant", `${this.id}-${this.cursor}`);
  }
}
