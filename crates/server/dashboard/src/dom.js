// Building elements, and changing those on the page to match new ones. Text only ever becomes text nodes.

const SVG_TAGS = new Set(["svg", "path", "rect", "text", "title"]);
const EVENTS = /** @type {const} */ ([
  "onchange",
  "onclick",
  "oninput",
  "onkeydown",
  "onpointerdown",
  "onpointerleave",
  "onpointermove",
  "onsubmit",
  "onblur",
]);

/** @typedef {Partial<Pick<GlobalEventHandlers, typeof EVENTS[number]>> & Record<string, unknown>} Attributes */

/** @type {(element: Element, name: string, value: string) => void} */
function set(element, name, value) {
  // The content security policy allows styles only this way.
  if (name === "style") /** @type {HTMLElement} */ (element).style.cssText = value;
  else element.setAttribute(name, value);
}

/** @type {(parent: Element, child: Child) => void} */
function append(parent, child) {
  if (Array.isArray(child)) child.forEach((each) => append(parent, each));
  else if (child || child === 0) parent.append(child instanceof Node ? child : String(child));
}

/**
 * `tag` may have classes, as `div.card`. An element with a `key` is replaced, and not changed, when that differs.
 * @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement}
 */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) Object.assign(element, { [key]: value });
    else if (value !== false && value != null) set(element, key, value === true ? "" : String(value));
  }
  append(element, children);
  return /** @type {HTMLElement} */ (element);
}

/** @type {(node: Node) => string | null} */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("key") : null);

/** @type {(old: ChildNode, fresh: ChildNode) => void} */
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || keyOf(old) !== keyOf(fresh)) return old.replaceWith(fresh);
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) set(old, name, value);
  const [into, from] = /** @type {HTMLElement[]} */ ([old, fresh]);
  for (const event of EVENTS) if (into[event] !== from[event]) Object.assign(into, { [event]: from[event] });
  morphChildren(old, fresh);
}

/** @type {(old: Element, fresh: Element) => void} */
function morphChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map([...old.children].map((child) => [keyOf(child), child]));
  for (const [key, child] of keyed) if (key !== null && !keys.has(key)) child.remove();
  /** @type {ChildNode | null} */
  let next = old.firstChild;
  for (const child of wanted) {
    const key = keyOf(child);
    /** @type {ChildNode | null | undefined} */
    const match = key === null ? (next && keyOf(next) === null ? next : null) : keyed.get(key);
    // What has a key stays where it is if it can, since moving an element takes the focus from it.
    while (match && next && next !== match && keyOf(next) === null) {
      /** @type {ChildNode} */
      const passed = next;
      next = passed.nextSibling;
      passed.remove();
    }
    if (match && match === next) next = match.nextSibling;
    else old.insertBefore(match ?? child, next);
    if (match) morph(match, child);
  }
  while (next) {
    const rest = next;
    next = rest.nextSibling;
    rest.remove();
  }
}

/**
 * What is typed, selected, focused and scrolled stays as it is.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function show(parent, ...children) {
  morphChildren(parent, h("div", {}, children));
}

/**
 * Those that are filled in.
 * @type {(form: EventTarget | null) => Record<string, string | undefined>}
 */
export function valuesOf(form) {
  const entries = [...new FormData(/** @type {HTMLFormElement} */ (form))];
  return Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value));
}

/** @type {(name: string, content: Blob) => void} */
export function download(name, content) {
  const url = URL.createObjectURL(content);
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}
