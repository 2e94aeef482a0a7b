// The admin API. The token stays in this tab, and leaves it only as a header.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value.trim()),
  forget: () => sessionStorage.removeItem("token"),
};

/** The sidecar answered, with an error. */
export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A number as it was written. JavaScript would round an 18-digit order number, and a person would approve another. */
export class Exact {
  constructor(source) {
    this.toString = () => source;
  }
}

const LEXEME = /"[^"\\]*(?:\\.[^"\\]*)*"|-?Infinity|NaN|-?\d[\d.eE+-]*/g;
const MARK = crypto.getRandomValues(new Uint32Array(4)).join("-");

function parse(source) {
  const safe = (word) => word[0] === '"' || (/^-?\d/.test(word) && String(+word) === word.replace(/\.0$/, ""));
  const marked = source.replace(LEXEME, (word) => (safe(word) ? word : `"${MARK}${word}"`));
  if (marked.length === source.length) return JSON.parse(source);
  const revive = (_, value) => (typeof value === "string" && value.startsWith(MARK) ? exact(value) : value);
  return JSON.parse(marked, revive);
}

const exact = (marked) => new Exact(marked.slice(MARK.length));

export async function ask(path, body) {
  // A header carries bytes, and the sidecar compares them as UTF-8.
  const bearer = String.fromCharCode(...new TextEncoder().encode(`Bearer ${token.get()}`));
  const reply = await fetch(`../api/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: bearer },
    cache: "no-store",
    signal: AbortSignal.timeout(10_000),
  });
  if (reply.ok) return parse(await reply.text());
  const { error } = await reply.json().catch(() => ({}));
  throw new Refused(reply.status, error ?? `HTTP ${reply.status}`);
}
