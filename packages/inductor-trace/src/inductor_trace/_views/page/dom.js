"use strict";
// What every view uses. Text reaches the page only through text nodes, never as markup.

let trace;

const SHAPES = new Set(["svg", "g", "path", "circle", "text"]);

function h(tag, attributes, ...children) {
  const element = SHAPES.has(tag) || tag === "title" ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(9).filter((child) => child != null && child !== false));
}

// As `fill`, but an element with a `data-key` takes over the focus, scrolling and opening of its predecessor.
function refill(element, ...children) {
  const keyed = () => [element, ...element.querySelectorAll("[data-key]")];
  const before = new Map(keyed().map((old) => [old.dataset.key, [old.scrollLeft, old.scrollTop, old.open, old === document.activeElement]]));
  fill(element, children);
  for (const now of keyed().reverse()) {
    const [left, top, open, focused] = before.get(now.dataset.key) ?? [];
    if (open) now.open = true;
    if (left || top) now.scrollTo(left, top);
    if (focused) now.focus({ preventScroll: true });
  }
}

// One stop of the Tab key for all `items`. The arrow keys move among them, and Enter clicks.
function roving(container, items, first = items[0]) {
  items.forEach((item) => item.setAttribute("tabindex", item === first ? 0 : -1));
  container.addEventListener("keydown", (event) => {
    const at = items.indexOf(event.target);
    const to = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: items.length - 1 }[event.key];
    if (at < 0 || event.altKey || (to == null && event.key !== "Enter")) return;
    event.preventDefault();
    if (to == null) event.target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    else items[to]?.focus();
  });
  return container;
}

function push(map, key, value) {
  if (!map.has(key)) map.set(key, []);
  map.get(key).push(value);
}

const unpacked = new Map();

function unpack(name) {
  if (!unpacked.has(name)) {
    const text = atob(document.getElementById(`data-${name}`).textContent);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(name, new Response(stream).json());
  }
  return unpacked.get(name);
}

function scaled(value, units) {
  if (value == null) return "";
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(value || 1) / 3)));
  const shown = value / 1000 ** power;
  const digits = shown >= 100 || Number.isInteger(value) && !power ? 0 : shown >= 10 ? 1 : 2;
  return `${shown.toFixed(digits)} ${units[power]}`.trim();
}

const duration = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const amount = (count) => scaled(count, ["", "k", "M", "G", "T"]);
const rate = (value) => (value == null ? "" : value.toFixed(value >= 100 ? 0 : 1));
const cost = (value) => (trace.timed ? duration(value) : trace.unit === "bytes moved" ? size(value) : String(+value.toFixed(1)));
const NOT_RECORDED = "not recorded";
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const sourceText = (file, line) => trace.files[file]?.lines?.[line - 1]?.trim() ?? "";
const placeName = (file, line) => `${trace.files[file]?.name ?? "?"}:${line}`;
const fileIndex = (path) => trace.files.findIndex((file) => file.path === path);
const dim = (...children) => h("span", { class: "dim" }, children);
const boundTag = (bound) => bound && h("span", { class: `tag ${bound}` }, bound);

// The end of a long name is what distinguishes it, so the middle is cut.
function clipped(text, kept = 6) {
  const cut = Math.max(0, text.length - kept);
  return h("span", { class: "mono ends", title: text }, h("span", { class: "clip" }, text.slice(0, cut)), text.slice(cut));
}

function bar(share, most, bound) {
  return h("div", { class: `bar ${bound ?? ""}` }, h("span", null, percent(share)),
    h("div", null, h("i", { style: `width:${(100 * share) / (most || 1)}%` })));
}

function card(title, remark, ...children) {
  return h("div", { class: "card" }, h("h2", null, title, h("small", null, remark)), children);
}

function wide(element) {
  element.classList.add("wide");
  return element;
}
