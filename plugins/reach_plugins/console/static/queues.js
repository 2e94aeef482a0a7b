// What waits for a person: approvals, and writes of unknown outcome.
// A card never moves or changes size. New ones go at the end, and a finished one stays until it is cleared.

import { Refused, ask } from "./api.js";
import { h, text } from "./dom.js";
import { clock, code, empty, facts, json, link, name, number } from "./parts.js";

const CARDS = 200;

export const APPROVALS = {
  path: "approvals",
  empty: () => empty("No call is waiting", "A call shows here when ", code("confirm"), " or a tool's ", code("risk"), " holds it."),
  body: (item) => h("pre", { "aria-label": "Arguments" }, json(item.arguments)),
  choices: (item) => [
    item.approvers.includes("operator") && { label: "Approve", step: "approve", kind: "primary", done: "Approved" },
    { label: "Deny", step: "deny", kind: "danger", done: "Denied" },
  ],
  hint: (item) => (item.approvers.includes("operator") ? "" : "Only the user can approve this, in the chat."),
};

export const WRITES = {
  path: "writes",
  empty: () => empty("Every write is accounted for", "A write shows here if it was sent and no clear answer came back."),
  body: () => h("p", {}, "Look it up in the service first. If it is settled as not done, a repeat will be sent."),
  choices: () => [
    { label: "It was done", step: "settle", body: { outcome: "done" }, done: "Settled as done" },
    { label: "It was not done", step: "settle", body: { outcome: "not_done" }, done: "Settled as not done" },
  ],
  hint: () => "",
};

class Card {
  finished = false;
  decided = false;
  #busy = false;

  constructor(kind, item, by) {
    this.status = h("p", { role: "status", class: "muted" }, kind.hint(item));
    this.buttons = kind.choices(item).filter(Boolean).map((choice) => {
      const button = h("button", { class: choice.kind }, choice.label);
      button.onclick = () => this.#decide(`${kind.path}/${encodeURIComponent(item.id)}/${choice.step}`, choice, by);
      return button;
    });
    this.node = h("article", { class: "card padded" },
      h("h2", {}, name(item.tool)),
      h("p", { class: "muted" }, text(item.reason)),
      kind.body(item),
      facts([
        ["Actor", item.actor], ["Session", item.session && link("session", item.session)], ["Route", item.route],
        ["Since", clock(item.time)], ["Expires", clock(item.expires)], ["Id", item.id],
      ]),
      h("footer", {}, this.buttons, this.status));
  }

  async #decide(path, choice, input) {
    if (this.finished || this.#busy) return;
    const by = input.value.trim();
    if (!by) {
      this.#say("Enter your name first, for the audit.", "bad");
      return input.focus();
    }
    this.#busy = true;
    try {
      await ask(path, { ...choice.body, by });
      this.decided = true;
      this.#finish(`${choice.done} by ${by}.`, "good");
    } catch (error) {
      const answered = error instanceof Refused;
      if (answered && [404, 409].includes(error.status)) this.#finish(`Not recorded: ${error.message}.`, "bad");
      else this.#say(answered ? `Not recorded: ${error.message}.` : "No answer came, so this may not be recorded.", "bad");
    } finally {
      this.#busy = false;
    }
  }

  gone() {
    if (!this.finished && !this.#busy) this.#finish("No longer waiting: it ended elsewhere, or expired.", "muted");
  }

  #finish(words, tone) {
    this.finished = true;
    this.node.classList.add("finished");
    // Not `disabled`, which would drop the focus.
    for (const button of this.buttons) button.setAttribute("aria-disabled", "true");
    this.#say(words, tone);
  }

  #say(words, tone) {
    Object.assign(this.status, { textContent: words, title: words, className: tone });
  }
}

export class Queue {
  #cards = new Map();
  // Decided here and cleared, but perhaps still in a list that was read just before.
  #cleared = [];

  constructor(kind, node, by) {
    Object.assign(this, { kind, by, list: h("div", {}), foot: h("div", {}) });
    node.replaceChildren(this.list, this.foot);
  }

  show(items) {
    if (!items) return;
    const waiting = new Set(items.map(({ id }) => id));
    for (const [id, card] of this.#cards) if (!waiting.has(id)) card.gone();
    this.#cleared = this.#cleared.filter((id) => waiting.has(id));
    const unseen = items.filter(({ id }) => !this.#cards.has(id) && !this.#cleared.includes(id));
    for (const item of unseen.splice(0, CARDS - this.#cards.size)) {
      const card = new Card(this.kind, item, this.by);
      this.#cards.set(item.id, card);
      this.list.append(card.node);
    }
    const more = `${number(unseen.length)} more are waiting. Clear the finished ones to make room.`;
    this.foot.replaceChildren(unseen.length ? h("p", { class: "muted" }, more) : this.#cards.size ? "" : this.kind.empty());
  }

  clear() {
    for (const [id, card] of this.#cards) {
      if (!card.finished) continue;
      if (card.decided) this.#cleared.push(id);
      card.node.remove();
      this.#cards.delete(id);
    }
  }
}
