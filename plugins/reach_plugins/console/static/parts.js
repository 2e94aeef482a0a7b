// The pieces that views are made of.

import { Exact } from "./api.js";
import { h, text } from "./dom.js";
import { toneOf } from "./figures.js";

export const ROWS = 200;
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const NUMBER = new Intl.NumberFormat("en");

export function clock(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? "" : `${DATE.format(date)} `) + TIME.format(date);
}

export function duration(ms) {
  if (ms == null) return "–";
  const units = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];
  const [size, unit] = units.find(([each]) => ms >= each) ?? [1, "ms"];
  return `${+(ms / size).toFixed(ms / size < 10 ? 1 : 0)} ${unit}`;
}

export const number = (value) => NUMBER.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
// Only all is 100%, and only none is 0%.
export const percent = (part) =>
  part == null ? "–" : `${+(part % 1 ? Math.min(99.9, Math.max(0.1, part * 100)) : part * 100).toFixed(1)}%`;

export const pill = (status, tone = toneOf(status)) => h("span", { class: `pill ${tone}` }, status.replaceAll("_", " "));
export const outcome = (event) => [pill(event.status), event.shadow && pill("shadow", "outline")];
export const name = (value) => h("span", { class: "name" }, text(value));
export const why = (event) => text(event.reason ?? event.code ?? httpError(event) ?? "");
const httpError = ({ details }) => (details?.http_status >= 400 ? `HTTP ${details.http_status}` : null);

// As JSON, since an id may hold half a surrogate pair, which a URL cannot.
export const link = (view, id) =>
  id == null ? text(null) : h("a", { href: `#/${view}/${encodeURIComponent(JSON.stringify(id))}` }, name(id));

/** What the details panel needs to find an event's story again. */
export const storyKey = (event) => event.id ?? event.time;
export const opener = (event, label) => h("button", { class: "link", "data-story": storyKey(event) }, label);

export const empty = (title, ...hint) => h("div", { class: "card empty" }, h("h2", {}, title), h("p", {}, hint));
export const code = (words) => h("code", {}, words);

export const tiles = (...all) =>
  h("div", { class: "tiles" }, all.map(([label, value, note, tone]) =>
    h("div", { class: "card tile" }, h("p", {}, label), h("strong", { class: tone }, value), h("p", {}, note))));

/** Each column is a heading, a function from a row to its cell, and a class. */
export function table(columns, rows) {
  const line = (row) => h("tr", {}, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))));
  const head = h("tr", {}, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)));
  return h("div", { class: "card table" },
    h("table", {}, h("thead", {}, head), h("tbody", {}, rows.slice(0, ROWS).map(line))),
    rows.length > ROWS && h("p", { class: "more muted" }, `Showing ${ROWS} of ${number(rows.length)}.`));
}

export const facts = (pairs) =>
  h("dl", {}, pairs.filter(([, value]) => value != null).map(([label, value]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value instanceof Node ? value : text(value)))));

/** A JSON value in full. Strings are quoted and escaped, so that none can pass for the fields around it. */
export function json(value, indent = "") {
  if (typeof value === "string") return h("span", { class: "string" }, text(JSON.stringify(value)));
  if (value === null || typeof value !== "object" || value instanceof Exact) return String(value);
  const list = Array.isArray(value);
  const inner = `${indent}  `;
  const lines = Object.entries(value).map(([key, item], index) =>
    [index ? ",\n" : "\n", inner, !list && [text(JSON.stringify(key)), ": "], json(item, inner)]);
  return [list ? "[" : "{", lines, lines.length > 0 && `\n${indent}`, list ? "]" : "}"];
}
