// A table whose order and length are in the state, under its `id`.

const FIRST_ROWS = 200;

function sorted(rows, column, down) {
  const texts = new Intl.Collator(undefined, { numeric: true });
  return rows.toSorted((one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return (down ? -1 : 1) * (typeof a === "number" ? a - b : texts.compare(a, b));
  });
}

// A column is {title, help, width, value, show, number, wrap}. `open(row)` is the change of state that a row leads to.
function table(id, columns, rows, { open, limit = FIRST_ROWS, current, bare } = {}) {
  const state = readState();
  const [, minus, sortedBy] = (state[`sort.${id}`] ?? "").match(/^(-?)(.*)/);
  const order = columns.find((column) => column.title === sortedBy);
  if (order) rows = sorted(rows, order, minus);
  limit = Math.max(+state[`rows.${id}`] || limit, rows.indexOf(current) + 10 * (current != null));

  const titles = columns.map((column) => {
    const down = column === order ? !minus : rows.some((row) => typeof column.value(row) === "number");
    return h("th", { class: column.number && "number", title: column.help, "aria-sort": column === order && (minus ? "descending" : "ascending") },
      link({ [`sort.${id}`]: `${down ? "-" : ""}${column.title}` }, { "data-key": `${id} by ${column.title}` }, column.title));
  });
  const lines = rows.slice(0, limit).map((row, index) =>
    h("tr", open && { class: row === current ? "opens current" : "opens", "data-key": `${id} ${index}`, onclick: () => go(open(row)) },
      columns.map((column) => h("td", { class: column.number ? "number" : column.wrap && "wrap" }, (column.show ?? column.value)(row)))));
  const body = h("tbody", null, lines);
  if (open) {
    roving(body, lines, lines[rows.indexOf(current)]);
    body.querySelectorAll("a").forEach((inner) => (inner.tabIndex = -1));
  }
  const widths = columns.map(({ width }) => h("col", width && { style: `width:${width}` }));
  return [
    h("table", null, h("colgroup", null, widths), !bare && h("thead", null, h("tr", null, titles)), body),
    rows.length > limit && link({ [`rows.${id}`]: limit + 1000 }, { "data-key": `${id} more` }, `Show ${Math.min(1000, rows.length - limit)} more`),
  ];
}
