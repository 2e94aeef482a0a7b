// Views of how things stand: tool health, breakers, jobs, and what shadow mode would have done.

import { VOLUME, chart, sparkline } from "./charts.js";
import { h, text } from "./dom.js";
import { group, health, isToolCall, slices } from "./figures.js";
import {
  clock, code, counted, duration, empty, link, name, number, opener, percent, pill, table, tiles, why,
} from "./parts.js";

const successTone = (part) => (part == null || part >= 0.95 ? null : part >= 0.8 ? "warn" : "bad");
const invalidTone = (part) => (part > 0.15 ? "bad" : part >= 0.05 ? "warn" : null);
const rate = (part, tone) => h("span", { class: tone(part) }, percent(part));

export function tools({ events: all, id, ...window }) {
  const events = id === undefined ? all : all.filter((event) => event.tool_name === id);
  const byTool = [...group(events, (event) => event.tool_name)]
    .filter(([, lines]) => lines.some(isToolCall))
    .sort(([a], [b]) => a.localeCompare(b));
  if (!byTool.length) {
    return empty("No tool calls in this window", "Success and latency are measured for the tools under ", code("tools:"),
      " in the policy. The invalid-call rate needs only the model's route.");
  }
  const total = health(events);
  const steps = slices(events, window);
  const invalidTop = [0.2, 0.5, 1].find((top) => steps.every(({ invalid }) => invalid <= top));
  return [
    tiles(
      ["Tool calls", number(total.runs), `${number(total.failures)} failed`],
      ["Success rate", percent(total.success), "of the calls that were sent", successTone(total.success)],
      ["Latency, p95", duration(total.p95), `median ${duration(total.p50)}`],
      ["Invalid-call rate", percent(total.invalid), "healthy under 5%", invalidTone(total.invalid)]),
    h("div", { class: "charts" },
      chart("Volume", steps, VOLUME, { asBars: true }),
      chart("Success rate", steps, [["success", "Succeeded", "good"]], { format: percent, top: 1 }),
      chart("Latency", steps, [["p95", "p95", "warn"], ["p50", "Median", "info"]], { format: duration }),
      chart("Invalid-call rate", steps, [["invalid", "Invalid", "warn"]], { format: percent, top: invalidTop })),
    table([
      ["Tool", ({ tool }) => link("tools", tool)],
      ["Over time", ({ lines }) => sparkline(slices(lines, window)), "wide"],
      ["Calls", ({ runs }) => number(runs), "number"],
      ["Success", ({ success }) => rate(success, successTone), "number"],
      ["Median", ({ p50 }) => duration(p50), "number wide"],
      ["p95", ({ p95 }) => duration(p95), "number wide"],
      ["Invalid", ({ invalid }) => rate(invalid, invalidTone), "number"],
      ["Main failure", ({ cause }) => text(cause), "wide muted"],
    ], byTool.map(([tool, lines]) => ({ tool, lines, ...health(lines) }))),
  ];
}

export function breakers({ events, lists }) {
  if (!lists.breakers) return null;
  if (!lists.breakers.length) {
    return empty("No breaker has seen a call yet", "A route gets one with the first call of a declared tool.");
  }
  const changes = events.filter(({ event }) => event === "breaker");
  const last = ({ route, tool }) => changes.findLast((change) => change.route === route && change.tool_name === tool);
  const state = (each) => [pill(each.open ? "open" : "closed"), last(each)?.shadow && pill("shadow", "outline")];
  const effect = (each) =>
    each.open ? `Failing tools ${last(each)?.shadow ? "would be" : "are"} refused until a test call succeeds` : "Calls pass";
  return table([
    ["Route", ({ route }) => name(route)],
    ["Covers", ({ tool }) => (tool ? name(tool) : "All its tools")],
    ["State", state],
    ["Last change", (each) => (last(each) ? clock(last(each).at) : "–"), "time"],
    ["Effect", effect, "wide muted"],
  ], lists.breakers.toSorted((a, b) => b.open - a.open));
}

export function jobs({ lists }) {
  if (!lists.jobs) return null;
  if (!lists.jobs.length) return empty("No jobs", "A call of a tool with ", code("job:"), " in the policy shows here.");
  const words = (value) => text(value == null || typeof value === "string" ? value : JSON.stringify(value));
  return table([
    ["Started", (job) => clock(job.time), "time"],
    ["Tool", (job) => name(job.tool)],
    ["State", (job) => pill(job.state)],
    ["Session", (job) => link("session", job.session), "wide"],
    ["Took", (job) => duration(job.ended && Date.parse(job.ended) - Date.parse(job.time)), "number wide"],
    ["Latest", (job) => words(job.reason ?? job.progress), "wide rest muted"],
  ], lists.jobs.toReversed());
}

const WOULD = {
  refused: "Refused",
  held: "Held for approval",
  mended: "Mended",
  cached: "Served from cache",
  repeat: "Merged a repeat",
  open: "Opened the breaker",
};

export function shadow({ events }) {
  const lines = events.filter((event) => event.shadow && event.status !== "closed");
  if (!lines.length) {
    return empty("Nothing would have changed", "With ", code("mode: shadow"), " on the policy, a route, a tool or a plugin,",
      " traffic passes untouched and what would have been done shows here.");
  }
  const kinds = group(lines, (line) => JSON.stringify([line.status, line.tool_name, line.route, line.plugin, line.code]));
  const rows = [...kinds.values()].map((each) => ({ count: each.length, last: each.at(-1) }));
  const calls = (status) => group(lines, (line) => (line.status === status ? line.id : null)).size;
  const others = lines.filter(({ status }) => !["refused", "held", "mended"].includes(status)).length;
  const would = ({ event, status }) => WOULD[status] ?? `${event}: ${status}`;
  return [
    tiles(
      ["Would be refused", number(calls("refused")), "by a guard or a limit", calls("refused") ? "bad" : null],
      ["Would be held", number(calls("held")), "for a person's approval", calls("held") ? "warn" : null],
      ["Would be mended", number(calls("mended")), "before being sent"],
      ["Other changes", number(others), "edits, merges and cache hits"]),
    table([
      ["Would have", ({ last }) => opener(last, would(last))],
      ["Tool", ({ last }) => name(last.tool_name ?? last.route)],
      ["How often", ({ count }) => counted(count, "time"), "number"],
      ["Plugin", ({ last }) => text(last.plugin), "wide"],
      ["Policy line", ({ last }) => text(last.policy_line), "wide"],
      ["Latest reason", ({ last }) => why(last), "wide rest muted"],
    ], rows.sort((a, b) => b.count - a.count)),
  ];
}
