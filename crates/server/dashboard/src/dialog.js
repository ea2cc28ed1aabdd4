// Dialogs, and the previews that follow a form as it is filled in.

import { Refusal } from "./api.js";
import { h, show, valuesOf } from "./dom.js";
import { withFault } from "./faults.js";
import { callout, trouble } from "./parts.js";
import { refresh } from "./route.js";

const TYPING_PAUSE = 250;

/** @typedef {Record<string, string | undefined>} Values */

/**
 * Asks the server about the latest values, one question at a time.
 * @template Answer
 */
export class Preview {
  /** @type {Answer | undefined} */
  answer;
  /** @type {unknown} */
  error;
  /** Whether the answer or the error is about the latest values. */
  isCurrent = false;
  /** @type {Values} */
  #values = {};
  #timer = 0;
  #isAsking = false;

  /** @param {(values: Values) => Promise<Answer | undefined>} ask @param {() => void} draw */
  constructor(ask, draw) {
    this.ask = ask;
    this.draw = draw;
  }

  /** @param {Values} values */
  follow(values, pause = TYPING_PAUSE) {
    [this.#values, this.isCurrent] = [values, false];
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#renew(), pause);
  }

  async #renew() {
    if (this.#isAsking) return;
    const values = this.#values;
    this.#isAsking = true;
    try {
      [this.answer, this.error] = [await this.ask(values), undefined];
    } catch (error) {
      [this.answer, this.error] = [undefined, error];
    }
    [this.#isAsking, this.isCurrent] = [false, values === this.#values];
    if (!this.isCurrent) this.follow(this.#values);
    this.draw();
  }
}

export const outdated = () =>
  new Refusal(
    409,
    "things have changed since that preview, so nothing was done; look at the new one, and confirm again",
  );

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());

/**
 * With a `preview`, it can be confirmed only once that has answered for the values as they are. With `effectOf`, the
 * preview is asked for again first, and must have the same effect.
 * @template Answer
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.verb
 * @param {boolean} [options.isDangerous]
 * @param {(values: Values) => Child} options.body
 * @param {{ask: (values: Values) => Promise<Answer | undefined>, draw: (answer?: Answer) => Child, effectOf?: (answer?: Answer) => unknown}} [options.preview]
 * @param {(values: Values, answer?: Answer) => Promise<unknown>} options.act
 */
export function openDialog({ title, verb, isDangerous, body, preview, act }) {
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-label": title }));
  const asking = preview && new Preview(preview.ask, draw);
  const values = () => (dialog.firstChild ? valuesOf(dialog.firstChild) : {});
  const isReady = () => !isBusy && (!asking || (asking.isCurrent && asking.answer !== undefined));
  let isBusy = false;
  /** @type {unknown} */
  let error;

  function oninput() {
    error = undefined;
    draw();
    asking?.follow(values());
    draw();
  }

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (!isReady()) return;
    isBusy = true;
    draw();
    const [given, seen] = [values(), asking?.answer];
    try {
      const effect = (/** @type {Answer | undefined} */ answer) => JSON.stringify(preview?.effectOf?.(answer));
      if (preview?.effectOf && effect(await preview.ask(given)) !== effect(seen)) throw outdated();
      await act(given, seen);
      dialog.close();
    } catch (refusal) {
      error = refusal;
      asking?.follow(values(), 0);
    }
    isBusy = false;
    draw();
    refresh();
  }

  function draw() {
    const [fields, fault] = withFault(asking?.error ?? error, () => body(values()));
    const outcome = [fault ? callout("error", trouble(fault)) : null, !asking?.error && preview?.draw(asking?.answer)];
    show(
      dialog,
      h(
        "form",
        { oninput, onsubmit },
        h("h2", {}, title),
        h("div.fields", {}, fields),
        h("div.outcome", { "aria-live": "polite", "aria-busy": String(asking?.isCurrent === false) }, outcome),
        h(
          "footer",
          {},
          h("button", { type: "button", onclick: () => dialog.close() }, "Close"),
          h(`button.${isDangerous ? "danger" : "primary"}`, { disabled: !isReady() }, verb),
        ),
      ),
    );
  }

  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  draw();
  oninput();
  dialog.showModal();
}
