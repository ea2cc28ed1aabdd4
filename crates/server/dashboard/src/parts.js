// The pieces that pages are made of.

import { h } from "./dom.js";
import { claimFault, messageOf, reworded } from "./faults.js";
import { UNKNOWN } from "./format.js";
import { adjust, href, hrefWith, refresh } from "./route.js";

/** @type {(title: Child, ...tools: Child[]) => Node} */
export const heading = (title, ...tools) =>
  h("header.heading", { key: "heading" }, h("h1", { tabindex: -1 }, title), h("div.tools", {}, tools));

/** @type {(title: string, tools: Child, ...body: Child[]) => Node} */
export const card = (title, tools, ...body) =>
  h("section.card", { key: title }, h("header", {}, h("h2", {}, title), h("div.tools", {}, tools)), body);

/**
 * The server's sentences have names in backticks, and neither a capital nor a full stop.
 * @type {(text: string) => Child}
 */
export function sentence(said) {
  const text = reworded(said);
  const whole = text.charAt(0).toUpperCase() + text.slice(1) + (/[.?…]$/.test(text) ? "" : ".");
  return whole.split(/`([^`]*)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));
}

/** @type {(title: string, hint: string, action?: Child) => Node} */
export const empty = (title, hint, action) =>
  h("div.empty", {}, h("strong", {}, title), h("p", {}, sentence(hint)), action);

/** @type {(tone: "info" | "warning" | "error", ...body: Child[]) => Node} */
export const callout = (tone, ...body) => h(`div.callout.${tone}`, { role: tone === "error" && "alert" }, body);

/** @type {(notes: string[]) => Child} */
export const footnotes = (notes) => notes.map((note) => h("p.footnote", {}, sentence(note)));

/** @type {(error: unknown) => Child} */
export const trouble = (error) => sentence(messageOf(error));

/** @type {Record<string, string | undefined>} */
const TONES = {
  running: "blue",
  starting: "blue",
  succeeded: "green",
  ready: "green",
  pending: "amber",
  stopping: "amber",
  pausing: "amber",
  draining: "amber",
  preempted: "violet",
  failed: "red",
  timed_out: "red",
  lost: "red",
  down: "red",
  quarantined: "red",
  spent: "red",
  nearly_spent: "amber",
};

/** @type {(state: string) => Node} */
export const badge = (state) => h(`span.badge.${TONES[state] ?? "grey"}`, {}, state.replace("_", " "));

/** @type {(text: string) => Child} */
export const known = (text) => (text === UNKNOWN ? h("span.unknown", {}, text) : text);

/** @type {(label: string, value: string, detail?: Child) => Node} */
export const stat = (label, value, detail) =>
  h("div.stat", {}, h("span.label", {}, label), h("strong", {}, known(value)), h("span.detail", {}, detail));

/** @type {(colour: string) => Node} */
export const swatch = (colour) => h("i.swatch", { style: `--colour: ${colour}` });

/** @type {(whole: number, ...parts: [amount: number, colour: string, look?: string][]) => Node} */
export const bar = (whole, ...parts) =>
  h(
    "div.bar",
    { "aria-hidden": "true" },
    parts.map(([amount, colour, look]) =>
      h("i", {
        class: look,
        style: `width: ${whole ? Math.min(100, (100 * amount) / whole) : 0}%; --colour: ${colour}`,
      }),
    ),
  );

/** @type {(id: string) => Node} */
export const jobLink = (id) => h("a", { href: href(["jobs", id]) }, id);

/** @type {(name: string) => Node} */
export const nodeLink = (name) => h("a", { href: href(["nodes", name]) }, name);

/** @type {(items: string[], draw: (item: string) => Child, most?: number) => Child} */
export const some = (items, draw, most = 8) => [
  items.slice(0, most).map((item, at) => [at > 0 && ", ", draw(item)]),
  items.length > most && ` and ${items.length - most} more`,
];

/**
 * Those with nothing to say are left out.
 * @type {(facts: Record<string, Child>) => Node}
 */
export const facts = (facts) =>
  h(
    "dl.facts",
    {},
    Object.entries(facts).map(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : null)),
  );

/**
 * A column's classes may be `number`, and `wide` for one that a phone leaves out.
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string} key
 * @param {([title: string, cell: (row: Row) => Child, classes?: string] | false)[]} all
 */
export function table(rows, key, all) {
  const columns = all.filter((column) => column !== false);
  const line = (/** @type {Row} */ row) =>
    h(
      "tr",
      { key: key(row) },
      columns.map(([, cell, classes]) => h("td", { class: classes }, cell(row))),
    );
  const titles = columns.map(([title, , classes]) => h("th", { class: classes, scope: "col" }, title));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows.map(line))));
}

/** @typedef {string | [value: string, label: string]} Choice */

/** @type {(choice: Choice) => [string, string]} */
const pair = (choice) => (typeof choice === "string" ? [choice, choice] : choice);

/** @type {(attributes: import("./dom.js").Attributes, choices: Choice[], chosen?: string | null) => Node} */
export const select = (attributes, choices, chosen) =>
  h(
    "select",
    attributes,
    choices
      .map(pair)
      .map(([value, label]) => h("option", { key: value, value, selected: value === (chosen ?? "") }, label)),
  );

/**
 * A menu that sets one key of the address.
 * @type {(label: string, key: string, choices: Choice[], chosen: string | null | undefined, also?: Query) => Child}
 */
export function menu(label, key, choices, chosen, also = {}) {
  /** @type {(event: Event) => void} */
  const onchange = ({ target }) => adjust({ ...also, [key]: /** @type {HTMLSelectElement} */ (target).value });
  return (
    choices.length > 1 && select({ key, "aria-label": label, "data-value": chosen ?? "", onchange }, choices, chosen)
  );
}

/**
 * The same as a row of links.
 * @type {(label: string, key: string, choices: Choice[], chosen: string | null | undefined, also?: Query) => Child}
 */
export const tabs = (label, key, choices, chosen, also = {}) =>
  choices.length > 1 &&
  h(
    "nav.tabs",
    { key, "aria-label": label },
    choices
      .map(pair)
      .map(([value, text]) =>
        h("a", { href: hrefWith({ ...also, [key]: value }), "aria-current": value === (chosen ?? "") && "true" }, text),
      ),
  );

/** @type {(label: string, control: Node, hint?: string) => Node} */
export function field(label, control, hint) {
  const element = /** @type {Element} */ (control);
  const fault = claimFault(element.getAttribute("name"));
  element.setAttribute("aria-label", label);
  if (fault) element.setAttribute("aria-invalid", "true");
  const note = fault ? h("small.harm", { role: "alert" }, sentence(fault)) : hint && h("small", {}, hint);
  return h("label.field", { key: label }, h("span", {}, label), control, note);
}

/** @type {(label: string, name: string, checked?: boolean) => Node} */
export const check = (label, name, checked) =>
  h("label.check", { key: name }, input(name, { type: "checkbox", checked }), label);

/** @type {(...buttons: Child[]) => Node} */
export const tools = (...buttons) => h("div.tools", {}, buttons);

/** @type {(text?: string) => string[] | undefined} */
export const words = (text) => text?.split(/[\s,]+/).filter(Boolean);

/** @type {(name: string, attributes?: import("./dom.js").Attributes) => Node} */
export const input = (name, attributes = {}) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @type {(tone: "info" | "warning" | "error", ...body: Child[]) => void} */
export function toast(tone, ...body) {
  const note = h(`div.toast.${tone}`, { onclick: () => note.remove() }, body);
  document.getElementById("toasts")?.append(note);
  setTimeout(() => note.remove(), tone === "info" ? 5000 : 30_000);
}

/**
 * A button that shows what went wrong, and takes no second click while it works.
 * @type {(label: string, act: () => unknown, look?: string) => Node}
 */
export function button(label, act, look) {
  /** @type {(event: Event) => Promise<void>} */
  async function onclick({ currentTarget }) {
    if (!currentTarget || busy.has(currentTarget)) return;
    busy.add(currentTarget);
    try {
      await act();
    } catch (error) {
      toast("error", trouble(error));
    }
    busy.delete(currentTarget);
    refresh();
  }
  return h("button", { key: label, type: "button", class: look, onclick }, label);
}

/** @type {WeakSet<EventTarget>} */
const busy = new WeakSet();
