// What the audit's lines mean, and their sums.

const TONES = {
  good: "ok passed served approved released spent closed done settled accepted",
  info: "replayed cached repeat mended answered running",
  warn: "held requested reasked retrying passed_invalid replaced abandoned expired partial",
  bad: "error unknown refused denied failed open lost unannounced",
};
const TONE = new Map(Object.entries(TONES).flatMap(([tone, words]) => words.split(" ").map((word) => [word, tone])));

export const toneOf = (status) => TONE.get(status) ?? "";
export const isTrouble = (event) => ["warn", "bad"].includes(toneOf(event.status));
const share = (part, whole) => (whole ? part / whole : null);

const SUCCEEDED = ["ok", "replayed", "cached"];
const UNENDED = ["held", "abandoned"];
const isRequest = (event) => event.event === "result" && event.tool_name !== null;
const isRun = (event) => isRequest(event) && !UNENDED.includes(event.status);
export const isToolCall = (event) => event.event === "call" || isRequest(event);
// A mend has no code.
const findsFault = ({ code, plugin }) => code === "invalid_arguments" || (plugin === "validate" && !code);

export function group(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (key != null) groups.get(key)?.push(item) ?? groups.set(key, [item]);
  }
  return groups;
}

/** One line for each call: a model's call gives way to the request that carried it out. */
export function callsIn(events) {
  const carriedOut = new Set(events.map((event) => event.event === "result" && event.details?.link_id));
  return events.filter(({ event, id }) => event === "result" || (event === "call" && !carriedOut.has(id)));
}

export function health(events) {
  const runs = events.filter(isRun);
  const failures = runs.filter((run) => !SUCCEEDED.includes(run.status));
  // As in the report and the metrics: refusals, replays and cache hits say nothing of the service.
  const sent = runs.filter(({ status }) => ["ok", "error", "unknown"].includes(status));
  const made = events.filter((event) => isToolCall(event) && !event.details?.link_id);
  // In shadow the call passes, and only the verdict says that it was invalid.
  const faulted = new Set(events.filter(findsFault).map(({ id, details }) => details?.link_id ?? id));
  const invalid = made.filter(({ id }) => faulted.has(id));
  const times = Float64Array.from(runs.filter((run) => run.attempt), (run) => run.duration_ms).sort();
  const quantile = (part) => times[Math.ceil(part * times.length) - 1] ?? null;
  const causes = group(failures, (run) => run.code ?? `HTTP ${run.details?.http_status ?? "error"}`);
  return {
    runs: runs.length,
    failures: failures.length,
    success: share(sent.filter(({ status }) => status === "ok").length, sent.length),
    invalid: share(invalid.length, made.length),
    p50: quantile(0.5),
    p95: quantile(0.95),
    cause: [...causes].sort((a, b) => b[1].length - a[1].length)[0]?.[0] ?? null,
  };
}

const STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400].map((seconds) => seconds * 1000);

/** The window in at most 40 or so equal steps, on round times so that bars keep their height as time passes. */
export function slices(events, { from, to }) {
  const step = STEPS.find((each) => (to - from) / each <= 40) ?? Math.ceil((to - from) / 40);
  const first = Math.floor(from / step);
  const found = group(events, ({ at }) => Math.floor(at / step));
  const slice = (_, index) => ({ at: (first + index) * step, step, ...health(found.get(first + index) ?? []) });
  return Array.from({ length: Math.max(1, Math.floor(to / step) - first + 1) }, slice);
}
