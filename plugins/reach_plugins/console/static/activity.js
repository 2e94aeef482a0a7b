// Views of what happened: live calls, sessions, and one call's story.

import { h, text } from "./dom.js";
import { callsIn, group, isTrouble, toneOf } from "./figures.js";
import {
  ROWS, clock, code, counted, duration, empty, facts, json, link, name, number, opener, outcome, storyKey, table, tiles,
  why,
} from "./parts.js";

const isTurn = ({ event }) => event === "turn";
const KINDS = { calls: callsIn, trouble: (all) => all.filter(isTrouble), turns: (all) => all.filter(isTurn), all: (all) => all };
const STAGES = { turn: "Model turn", call: "Model's call", result: "Request", late: "Late result" };
const SEARCHED = ["tool_name", "route", "session_id", "actor", "status", "code", "id", "trace_id", "plugin"];

const stage = ({ event }) => STAGES[event] ?? event[0].toUpperCase() + event.slice(1);
const subject = (event) => name(event.tool_name ?? event.details?.model ?? event.route ?? event.plugin ?? event.event);
const tokens = (events) =>
  events.filter(isTurn).reduce((sum, { details }) => sum + (details?.input_tokens ?? 0) + (details?.output_tokens ?? 0), 0);
const noMatch = () => empty("Nothing matches", "Change the filter to see more.");

function matching(filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  return (event) => words.every((word) => SEARCHED.some((key) => event[key]?.toLowerCase().includes(word)));
}

export function calls({ events, filter, kind }) {
  if (!events.length) {
    return empty("No calls yet", "Point the agent at the sidecar, with ", code("OPENAI_BASE_URL"), " or ",
      code("HTTPS_PROXY"), ". Each call shows here within a second or two.");
  }
  const rows = KINDS[kind](events).filter(matching(filter)).reverse();
  if (!rows.length) return noMatch();
  return table([
    ["Time", (event) => clock(event.at), "time"],
    ["Tool", (event) => opener(event, subject(event))],
    ["Status", outcome],
    ["Stage", stage, "wide muted"],
    ["Session", (event) => link("session", event.session_id), "wide"],
    ["Took", (event) => duration(event.duration_ms), "number wide"],
    ["Reason", why, "wide rest muted"],
  ], rows);
}

export function sessions({ events, filter }) {
  const all = [...group(events, (event) => event.session_id)].map(([id, lines]) => ({ id, lines }));
  if (!all.length) {
    return empty("No sessions yet", "A session is one conversation. It is known from the model's traffic, or from a ",
      code("Reach-Session"), " header.");
  }
  const rows = all.filter(({ lines }) => lines.some(matching(filter))).sort((a, b) => b.lines.at(-1).at - a.lines.at(-1).at);
  if (!rows.length) return noMatch();
  return table([
    ["Session", ({ id }) => link("session", id)],
    ["Actor", ({ lines }) => name(lines.find(({ actor }) => actor)?.actor), "wide"],
    ["Turns", ({ lines }) => number(lines.filter(isTurn).length), "number wide"],
    ["Calls", ({ lines }) => number(callsIn(lines).length), "number"],
    ["Problems", ({ lines }) => number(callsIn(lines).filter(isTrouble).length), "number"],
    ["Tokens", ({ lines }) => number(tokens(lines)), "number wide"],
    ["Last seen", ({ lines }) => clock(lines.at(-1).at), "number"],
  ], rows);
}

function notes(event) {
  const all = [
    isTurn(event) && counted(tokens([event]), "token"),
    event.event === "result" && event.attempt > 1 && `${event.attempt} attempts`,
    event.duration_ms != null && duration(event.duration_ms),
    event.plugin && `by ${event.details?.by ?? event.plugin}`,
    event.policy_line && `policy line ${event.policy_line}`,
  ];
  return text(all.filter(Boolean).join(" · "));
}

function timeline(events, title, more = () => null) {
  const step = (event) =>
    h("li", { class: toneOf(event.status) }, h("time", {}, clock(event.at)),
      h("div", {}, h("p", { class: "step" }, title(event), outcome(event), h("span", { class: "muted" }, notes(event))),
        h("p", { class: "muted" }, why(event)), more(event)));
  return [
    events.length > ROWS && h("p", { class: "muted" }, `Showing the latest ${ROWS} of ${counted(events.length, "event")}.`),
    h("ol", { class: "timeline" }, events.slice(-ROWS).map(step)),
  ];
}

/** A turn's line is written as it ends, after those of its calls. A reader expects it before them. */
function turnsFirst(lines) {
  const first = new Map(lines.map(({ details }, index) => [details?.turn_id, index]).reverse());
  const place = (line, index) => (isTurn(line) && first.has(line.id) ? first.get(line.id) - 0.5 : index);
  return lines.map((line, index) => [place(line, index), line]).sort(([a], [b]) => a - b).map(([, line]) => line);
}

export function session({ events, id }) {
  const lines = events.filter((event) => event.session_id === id);
  if (!lines.length) return empty("Nothing is kept of this session", "Its lines are in the audit file, if it had any.");
  const made = callsIn(lines);
  const problems = made.filter(isTrouble).length;
  return [
    tiles(
      ["Model turns", number(lines.filter(isTurn).length), counted(tokens(lines), "token")],
      ["Tool calls", number(made.length), counted(group(made, (call) => call.tool_name).size, "tool")],
      ["Problems", number(problems), "calls that failed or were stopped", problems ? "warn" : null],
      ["Lasted", duration(lines.at(-1).at - lines[0].at), `from ${clock(lines[0].at)}`]),
    h("div", { class: "card padded" },
      timeline(turnsFirst(lines), (event) => [h("b", {}, stage(event)), opener(event, subject(event))])),
  ];
}

export function story(events, key) {
  const own = events.filter((event) => storyKey(event) === key);
  const ids = new Set([key, ...own.flatMap(({ details }) => [details?.link_id, details?.approval_id])].filter(Boolean));
  for (const { id, details } of events) if (ids.has(details?.link_id)) ids.add(id);
  const last = own.at(-1);
  if (!last) return empty("This is no longer kept", "Its lines are in the audit file.");
  const line = ({ at, ...rest }) => h("details", {}, h("summary", {}, "Audit line"), h("pre", {}, json(rest)));
  return [
    h("h2", { class: "step" }, subject(last), outcome(last)),
    facts([
      ["Id", last.id], ["Route", last.route], ["Session", last.session_id && link("session", last.session_id)],
      ["Actor", last.actor], ["Trace", last.trace_id],
    ]),
    last.params && h("pre", {}, json(last.params)),
    timeline(events.filter((event) => ids.has(storyKey(event))), (event) => h("b", {}, stage(event)), line),
  ];
}
