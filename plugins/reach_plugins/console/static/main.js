// Signs in, asks the sidecar for news, and shows the view that the address names.

import * as activity from "./activity.js";
import { Refused, ask, token } from "./api.js";
import { h, morph, text } from "./dom.js";
import { Log } from "./log.js";
import { clock, counted, duration } from "./parts.js";
import { APPROVALS, Queue, WRITES } from "./queues.js";
import * as standing from "./standing.js";

const POLL_MS = 1000;
const VIEWS = new Map(Object.entries({
  calls: ["Live calls", "What the agent is doing, newest first. Choose a call for its story.", activity.calls],
  sessions: ["Sessions", "Each conversation, most recent first.", activity.sessions],
  session: ["Session", "Every turn, call and decision, in order.", activity.session],
  tools: ["Tool health", "How well each tool works, and how well the model calls it.", standing.tools],
  breakers: ["Breakers", "A breaker opens when a service keeps failing, so that it can recover.", standing.breakers],
  approvals: ["Approvals", "An approval lets one call run once, with exactly these arguments."],
  writes: ["Unknown writes", "Each may or may not have taken effect, and blocks its repeats until it is settled."],
  jobs: ["Jobs", "Long-running work that the sidecar follows for the agent.", standing.jobs],
  shadow: ["Shadow mode", "What the policy would have done, had it been enforced.", standing.shadow],
}));
const LISTS = { breakers: "breakers", approvals: "approvals", writes: "writes?state=unknown", jobs: "jobs" };

const $ = (id) => document.getElementById(id);
const log = new Log();
const lists = {};
const queues = { approvals: new Queue(APPROVALS, $("approvals"), $("by")), writes: new Queue(WRITES, $("writes"), $("by")) };
let place = { view: "calls" };
// While paused, the window as it was then.
let paused = null;
// The events behind the rows on show, which may since have left the log.
let shown = [];
let polling = false;

function readAddress() {
  const given = location.hash.match(/^#token=(.*)/);
  if (given) {
    history.replaceState(null, "", "#/calls");
    token.set(new URLSearchParams(`token=${given[1].replaceAll("+", "%2B")}`).get("token"));
  }
  const [, view, id] = location.hash.split("/");
  try {
    return VIEWS.has(view) ? { view, id: id && String(JSON.parse(decodeURIComponent(id))) } : { view: "calls" };
  } catch {
    return { view: "calls" };
  }
}

function navigate() {
  place = readAddress();
  const [title, about] = VIEWS.get(place.view);
  $("title").replaceChildren(title, place.id ? h("span", { class: "of" }, " ", text(place.id)) : "");
  $("about").textContent = about;
  for (const node of document.querySelectorAll("[data-for]")) node.hidden = !node.dataset.for.split(" ").includes(place.view);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash.startsWith(`#/${place.view}`) ? "page" : null;
  for (const queue of Object.values(queues)) queue.clear();
  $("details").close();
  $("view").replaceChildren();
  $("filter").value = "";
  draw();
  poll();
}

function draw() {
  if (!log.now) return;
  const [, , view] = VIEWS.get(place.view);
  const window = (place.view === "calls" && paused) || log.window($("span").hidden ? Infinity : +$("span").value);
  const state = { ...window, lists, id: place.id, filter: $("filter").value, kind: $("kind").value };
  morph($("view"), h("div", {}, view?.(state)));
  queues[place.view]?.show(lists[place.view]);
  shown = [...window.events];
  $("window").textContent =
    `${clock(window.from)} to ${clock(window.to)} (${duration(window.to - window.from)}) · ` +
    `${counted(shown.length, "event")} from this sidecar`;
}

function refresh() {
  const counts = {
    breakers: lists.breakers?.filter(({ open }) => open).length,
    approvals: lists.approvals?.length,
    writes: lists.writes?.length,
  };
  for (const [name, count] of Object.entries(counts)) $(`count-${name}`).textContent = count || "";
  const waiting = (counts.approvals ?? 0) + (counts.writes ?? 0);
  document.title = `${waiting ? `(${waiting}) ` : ""}Agent-Reach`;
  // These lists grow at the top, which would move a row from under the pointer or the keyboard.
  const inUse = !$("still").hidden && $("view").querySelector("tbody:hover, tbody :focus-visible");
  $("still").textContent = inUse && !paused ? "Held still while you are on the list" : "";
  if (!inUse && !$("details").open) draw();
}

function report(state, tone, trouble = "") {
  if ($("connection").textContent !== state) Object.assign($("connection"), { textContent: state, className: `pill ${tone}` });
  if ($("trouble").textContent !== trouble) Object.assign($("trouble"), { textContent: trouble, hidden: !trouble });
}

/** Returns what could not be read. With the store down the lists fail, and the rest of the console still works. */
async function pullLists() {
  const names = Object.keys(LISTS).filter((name) => name !== "jobs" || place.view === "jobs");
  const answers = await Promise.allSettled(names.map(async (name) => (lists[name] = await ask(LISTS[name]))));
  const failed = names.filter((_, index) => answers[index].reason);
  const cause = answers.find(({ reason }) => reason)?.reason.message;
  return failed.length ? `Cannot read ${failed.join(" or ")}: ${cause}.` : "";
}

async function poll() {
  $("gate").hidden = !($("app").hidden = !token.get());
  if (!token.get()) return $("token").focus();
  if (polling) return;
  polling = true;
  while (token.get()) {
    const tried = token.get();
    try {
      await log.pull();
      const trouble = await pullLists();
      report(trouble ? "Degraded" : "Connected", trouble ? "warn" : "good", trouble);
    } catch (error) {
      if (error instanceof Refused && error.status === 401) {
        if (token.get() === tried) token.forget();
        $("gate-error").textContent = "The sidecar did not accept that token.";
        continue;
      }
      const age = log.now ? ` What you see is from ${clock(log.now)}.` : "";
      report("Disconnected", "bad", `The sidecar does not answer. Trying again.${age}`);
    }
    refresh();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  polling = false;
  $("details").close();
  poll();
}

$("gate").onsubmit = (event) => {
  event.preventDefault();
  token.set($("token").value);
  $("token").value = $("gate-error").textContent = "";
  poll();
};
$("leave").onclick = () => {
  token.forget();
  location.reload();
};
$("pause").onclick = () => {
  paused = paused ? null : { ...log.window(Infinity), events: shown };
  $("pause").textContent = paused ? "Resume" : "Pause";
  draw();
};
$("clear").onclick = () => {
  queues[place.view].clear();
  draw();
};
$("view").onclick = ({ target }) => {
  const opener = !target.closest("a") && target.closest("tr, li")?.querySelector("[data-story]");
  if (!opener) return;
  $("story").replaceChildren(h("div", {}, activity.story(shown, opener.dataset.story)));
  $("details").showModal();
};
$("close").onclick = () => $("details").close();
$("details").addEventListener("click", ({ target }) => target === $("details") && $("details").close());
$("filter").oninput = $("kind").onchange = $("span").onchange = draw;
$("by").value = sessionStorage.getItem("by") ?? "";
$("by").oninput = () => sessionStorage.setItem("by", $("by").value);
addEventListener("hashchange", navigate);
navigate();
