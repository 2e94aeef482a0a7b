// Charts over time. Only the marks are SVG, stretched to fit, so labels keep their size at any width.

import { h, svg } from "./dom.js";
import { clock, duration, number } from "./parts.js";

const HEIGHT = 100;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((each) => each * unit).find((each) => each >= value && each % 2 === 0);
}

const plot = (slices, label, marks) =>
  svg("svg", { viewBox: `0 0 ${slices.length} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    marks);

/** Each series is a field of a slice, its label and its tone. A later one is drawn over an earlier one. */
function bars(slices, series, top) {
  return series.map(([field, , tone]) => slices.map((slice, x) => {
    const height = (slice[field] / top) * HEIGHT;
    return height > 0 && svg("rect", { class: tone, x: x + 0.12, width: 0.76, y: HEIGHT - height, height });
  }));
}

function lines(slices, series, top) {
  return series.map(([field, , tone]) => {
    const at = (slice, x) => slice[field] != null && `${x + 0.5} ${HEIGHT - (slice[field] / top) * HEIGHT}`;
    const points = slices.map(at);
    const path = (kind, step) => svg("path", { class: `${kind} ${tone}`, d: points.map(step).join("") });
    return [
      path("line", (point, x) => (point ? (points[x - 1] ? "L" : "M") + point : "")),
      path("dots", (point) => (point ? `M${point}h0` : "")),
    ];
  });
}

export function chart(title, slices, series, { format = number, top, asBars = false } = {}) {
  top ??= roundUp(Math.max(...slices.flatMap((slice) => series.map(([field]) => slice[field] ?? 0))));
  const tip = (slice) => [clock(slice.at), ...series.map(([field, label]) => `${label}: ${format(slice[field])}`)];
  const targets = slices.map((slice, x) =>
    svg("rect", { class: "target", x, width: 1, height: HEIGHT }, svg("title", {}, tip(slice).join("\n"))));
  const labels = (kind, all) => h("div", { class: kind }, all.map((label) => h("span", {}, label)));
  return h("figure", { class: "card chart" },
    h("figcaption", {}, h("h2", {}, title), series.map(([, label, tone]) => h("span", { class: `key ${tone}` }, label))),
    labels("y", [top, top / 2, 0].map(format)),
    plot(slices, `${title} over time`, [(asBars ? bars : lines)(slices, series, top), targets]),
    labels("x", [clock(slices[0].at), `steps of ${duration(slices[0].step)}`, clock(slices.at(-1).at)]));
}

export const VOLUME = [["runs", "Calls", "info"], ["failures", "Failed", "bad"]];

export const sparkline = (slices) =>
  h("span", { class: "spark" },
    plot(slices, "Calls over time", bars(slices, VOLUME, Math.max(1, ...slices.map(({ runs }) => runs)))));
