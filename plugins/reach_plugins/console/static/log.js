// The latest audit lines, oldest first.

import { ask } from "./api.js";

const KEPT = 20_000;

export class Log {
  events = [];
  // The sidecar's time, since the browser's clock may differ. No line is missing from `since` to `now`.
  now = 0;
  since = 0;
  #cursor = 0;
  #started = null;

  async pull() {
    const answer = await ask(`events?after=${this.#cursor}`);
    if (answer.started !== this.#started) {
      const stale = this.#cursor > 0;
      [this.#started, this.#cursor] = [answer.started, 0];
      if (stale) return this.pull();
    }
    for (const event of answer.events) {
      event.at = Date.parse(event.time);
      this.events.push(event);
    }
    this.now = Date.parse(answer.now);
    this.since ||= Date.parse(answer.started);
    // Lines went by unseen. Figures across the gap would be wrong, so what came before it goes too.
    const gap = answer.cursor - this.#cursor > answer.events.length;
    const kept = Math.min(KEPT, gap ? answer.events.length : Infinity);
    if (gap || this.events.length > kept) {
      this.events.splice(0, this.events.length - kept);
      this.since = this.events[0]?.at ?? this.now;
    }
    this.#cursor = answer.cursor;
  }

  window(span) {
    const from = Math.max(this.since, this.now - span);
    return { from, to: this.now, events: from > this.since ? this.events.filter(({ at }) => at >= from) : this.events };
  }
}
