"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// From the worst outcome to the least eventful. The signs carry the meaning without colour.
const SIGNS = {
  error: "!", wrong: "✕", imprecise: "≈", known: "k", inconclusive: "?", pass: "✓", unsupported: "–",
};
const rank = (outcome) => Object.keys(SIGNS).indexOf(outcome);
const number = (n) => n.toLocaleString("en-US");
const unique = (items) => [...new Set(items)];
const derivative = (cell) => `order ${cell.order}${cell.mode === "forward" ? " forward" : ""}`;
const place = (cell) => `${cell.op}, ${cell.dtype}, ${derivative(cell)}`;

// Strings become text nodes, so that no name or message is ever read as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(2).filter(Boolean));
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const breakable = (name) => name.split(/(?<=_)/).map((word) => [word, html("wbr", {})]);

// Each sampled element's error and bound, on a logarithmic axis with a lane for 0 and one for NaN.
function plot(errors) {
  const points = errors.map((point) => point.map(Number)).sort((a, b) => a[0] - b[0]);
  const width = Math.max(300, (byId("detail").clientWidth || innerWidth) - 34);
  const [height, left, top, bottom] = [200, 56, 10, 172];
  const sizes = points.flatMap((point) => point.slice(1));
  const logs = sizes.filter((size) => size > 0 && Number.isFinite(size)).map(Math.log10);
  const high = logs.length ? Math.floor(Math.max(...logs)) + 1 : 0;
  // Bounds at the edge of underflow would squeeze everything else into a line.
  const least = logs.length ? Math.floor(Math.min(...logs)) : -1;
  const middle = logs.toSorted((a, b) => a - b)[logs.length >> 1] ?? 0;
  const low = Math.max(least, Math.floor(middle) - 12);
  const lost = sizes.some((size) => !Number.isFinite(size));
  const [ceiling, floor] = [lost ? top + 20 : top, bottom - 18];
  const heightOf = (log) => floor + ((log - low) / (high - low)) * (ceiling - floor);
  const y = (size) =>
    !Number.isFinite(size) ? top : Math.log10(size) < low ? bottom : heightOf(Math.log10(size));
  const pitch = (width - left - 4) / points.length;
  const x = (k) => left + (k + 0.5) * pitch;

  const ticks = [[bottom, low > least ? "≈ 0" : "0"], ...(lost ? [[top, "NaN, ∞"]] : [])];
  for (let log = high; log >= low; log -= Math.ceil((high - low) / 5)) {
    ticks.push([heightOf(log), log ? `1e${log}` : "1"]);
  }
  const every = Math.ceil(44 / pitch);
  const reach = Math.min(pitch / 2, 14);
  const radius = points.length > 60 ? 2.2 : 3.2;
  const description = "Error (dots) and bound (dashes) by flat element index. Red is over the bound.";
  return html("figure", {},
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description },
      ticks.map(([at, label]) => [
        svg("line", { class: "rule", x1: left, x2: width, y1: at, y2: at }),
        svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, label),
      ]),
      points.map(([index, error, bound], k) => [
        svg("line", { class: "bound", x1: x(k) - reach, x2: x(k) + reach, y1: y(bound), y2: y(bound) }),
        svg("circle", { class: error <= bound ? "within" : "beyond", cx: x(k), cy: y(error), r: radius },
          svg("title", {}, `element ${index}: error ${error.toPrecision(3)}, bound ${bound.toPrecision(3)}`)),
        k % every === 0 && x(k) < width - 12 &&
          svg("text", { x: x(k), y: height - 8, "text-anchor": "middle" }, String(index)),
      ])),
    html("figcaption", {}, description));
}

function describeFailure(failure, position) {
  const causes = unique(failure.findings.map((finding) => finding.cause)).join(", ");
  const notes = Object.entries(failure.known ?? {}).map(([key, note]) => `${key}: ${note}`);
  const crashed = failure.verdict === "error";
  const code = [failure.reproducer, failure.command].filter(Boolean);
  return html("details", position ? {} : { open: "" },
    html("summary", {},
      html("span", { class: `badge ${failure.verdict}` }, failure.verdict),
      ` sample ${failure.sample}, seed ${failure.seed}`,
      causes && html("span", { class: "faint" }, ` · cause: ${causes}`)),
    failure.known && [html("h3", {}, "Listed as known"), notes.map((note) => html("p", {}, note))],
    failure.findings.map((finding) => [
      html("pre", {}, finding.text),
      finding.errors.length > 0 && plot(finding.errors),
    ]),
    crashed && failure.notes.map((note) => html("pre", {}, note)),
    code.length > 0 && html("h3", {}, "To reproduce"),
    code.map((text) => html("pre", { class: "code" }, text)),
    !crashed && failure.notes.map((note) => html("p", { class: "faint" }, `Note: ${note}`)));
}

let chosen = null;

function choose(cell) {
  chosen = cell;
  byId("grid").querySelector("[aria-current]")?.removeAttribute("aria-current");
  byId("detail").replaceChildren();
  if (!cell) return;
  cell.button.setAttribute("aria-current", "true");
  const close = html("button", { id: "close", class: "plain", type: "button" }, "Back");
  close.onclick = leave;
  const power = cell.outcome === "pass" && cell.power
    ? ` A relative error of ${cell.power} in a whole gradient would have been seen. That is the power`
      + " of this check: a smaller fault may hide in rounding, and a wider dtype shows more."
    : "";
  const failures = cell.failures.toSorted((a, b) =>
    !!a.known - !!b.known || rank(a.verdict) - rank(b.verdict) || !a.reproducer - !b.reproducer);
  fill(byId("detail"), {}, [
    close,
    html("h2", {}, place(cell)),
    html("p", {}, Object.entries(cell.counts).sort(([a], [b]) => rank(a) - rank(b)).map(
      ([outcome, count]) => html("span", { class: `badge ${outcome}` }, `${count} ${outcome}`))),
    html("p", { class: "faint" },
      `${number(cell.checked)} elements checked, ${number(cell.unchecked)} unchecked.${power}`),
    failures.map(describeFailure),
    cell.notes.length > 0 && [html("h3", {}, "Notes"), cell.notes.map((note) => html("p", {}, note))],
  ]);
  byId("detail").scrollTop = 0;
}

// On a phone the details cover the grid, until they are left.
function enter(cell) {
  byId("detail").classList.add("open");
  choose(cell);
  if (byId("close").offsetParent) byId("detail").focus();
}

function leave() {
  byId("detail").classList.remove("open");
  chosen?.button.focus();
}

const operators = new Map();
for (const cell of data.cells) {
  const label = `${place(cell)}: ${cell.outcome}${cell.partial ? ", on some inputs" : ""}`;
  cell.button = html("button", {
    type: "button", class: `${cell.outcome}${cell.partial ? " partial" : ""}`,
    title: label, "aria-label": label,
  }, SIGNS[cell.outcome]);
  cell.button.onclick = () => enter(cell);
  if (!operators.has(cell.op)) operators.set(cell.op, []);
  operators.get(cell.op).push(cell);
}
const derivatives = unique(data.cells.map(derivative));
const pressed = new Set();

function draw() {
  const narrow = (all, id) => (byId(id).value ? [byId(id).value] : all);
  const [dtypes, orders] = [narrow(data.dtypes, "dtype"), narrow(derivatives, "order")];
  const words = byId("name").value.toLowerCase().split(/[\s,]+/).filter(Boolean);
  const wanted = (cell) => !pressed.size || Object.keys(cell.counts).some((o) => pressed.has(o));
  const worst = (cells) => Math.min(...cells.map((cell) => rank(cell.outcome)));
  const rows = [...operators]
    .filter(([op]) => !words.length || words.some((word) => op.toLowerCase().includes(word)))
    .map(([op, cells]) => [op, cells.filter((c) => dtypes.includes(c.dtype) && orders.includes(derivative(c)))])
    .filter(([, cells]) => cells.some(wanted))
    .sort(([a, as], [b, bs]) => (byId("sort").value === "worst" && worst(as) - worst(bs)) || a.localeCompare(b));
  const columns = (make) => dtypes.map((dtype) => orders.map((order, k) => make(dtype, order, k ? "" : "first")));

  byId("grid").replaceChildren(
    html("thead", {},
      html("tr", {}, html("th", {}),
        dtypes.map((dtype) => html("th", { class: "first", colspan: orders.length, scope: "colgroup" }, dtype))),
      html("tr", {}, html("th", {}, "operator / order"),
        columns((_, order, edge) => html("th", { class: edge, scope: "col", title: order },
          order.replace("order ", "").replace(" forward", "f"))))),
    html("tbody", {}, rows.map(([op, cells]) =>
      html("tr", {}, html("th", { scope: "row" }, breakable(op)), columns((dtype, order, edge) => {
        const cell = cells.find((c) => c.dtype === dtype && derivative(c) === order);
        cell?.button.classList.toggle("muted", !wanted(cell));
        return html("td", { class: edge }, cell?.button);
      })))));
  const shown = rows.flatMap(([, cells]) => cells).filter(wanted);
  const legend = [
    shown.some((cell) => cell.partial) && "A grey corner: some inputs were not checked.",
    shown.some((cell) => cell.mode === "forward") && "f: forward mode.",
  ];
  byId("shown").textContent = [
    rows.length ? `${rows.length} of ${operators.size} operators.` : "No operator matches the filters.",
    ...legend.filter(Boolean),
  ].join(" ");
  choose(shown.includes(chosen) ? chosen : shown.toSorted((a, b) => rank(a.outcome) - rank(b.outcome))[0]);
}

byId("warnings").append(...data.warnings.map((warning) => html("li", {}, warning)));
byId("dtype").append(...data.dtypes.map((dtype) => html("option", {}, dtype)));
byId("order").append(...derivatives.map((order) => html("option", {}, order)));
for (const outcome of Object.keys(SIGNS).filter((outcome) => data.counts[outcome])) {
  const button = html("button", { type: "button", class: outcome, "aria-pressed": "false" },
    `${SIGNS[outcome]} ${number(data.counts[outcome])} ${outcome}`);
  button.onclick = () => {
    if (!pressed.delete(outcome)) pressed.add(outcome);
    button.setAttribute("aria-pressed", pressed.has(outcome));
    draw();
  };
  byId("outcomes").append(button);
}
byId("filters").oninput = draw;
byId("filters").onsubmit = (event) => event.preventDefault();
addEventListener("keydown", (event) => event.key === "Escape" && leave());
draw();
