// Builds elements. A string only ever becomes a text node or an attribute's value.

// What a person cannot see, or what changes how its neighbours look: controls, bidi marks, odd spaces, fillers.
const UNSEEN = /((?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const codePoint = (char) => `U+${char.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

/** Text that a model or a user may have written, with each unseen character named. */
export function text(value) {
  if (value == null) return h("span", { class: "muted" }, "–");
  const mark = (char) => (char === "\n" ? [h("mark", {}, "↵"), "\n"] : h("mark", {}, codePoint(char)));
  return h("bdi", {}, String(value).split(UNSEEN).map((part, index) => (index % 2 ? mark(part) : part || null)));
}

/** Makes `old` like `fresh` in place, so that focus, selection and scrolling survive a refresh. */
export function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((next, index) => {
    const node = old.childNodes[index];
    if (!node) return old.append(next);
    if (node.isEqualNode(next)) return;
    if (node.nodeName !== next.nodeName || node.nodeType === Node.TEXT_NODE) return node.replaceWith(next);
    for (const name of node.getAttributeNames()) if (!next.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of next.attributes) node.setAttribute(name, value);
    morph(node, next);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}
