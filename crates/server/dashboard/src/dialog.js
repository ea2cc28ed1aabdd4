// Dialogs, and the previews that follow a form as it is filled in.

import { h, show, valuesOf } from "./dom.js";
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

/**
 * With a `preview`, it can be confirmed only once that has answered for the values as they are.
 * @template Answer
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.verb
 * @param {boolean} [options.isDangerous]
 * @param {(values: Values) => Child} options.body
 * @param {{ask: (values: Values) => Promise<Answer | undefined>, draw: (answer?: Answer) => Child}} [options.preview]
 * @param {(values: Values) => Promise<unknown>} options.act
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
    await act(values()).then(
      () => dialog.close(),
      (/** @type {unknown} */ refusal) => (error = refusal),
    );
    isBusy = false;
    draw();
    refresh();
  }

  function draw() {
    const fault = error ?? asking?.error;
    const outcome = fault ? callout("error", trouble(fault)) : preview?.draw(asking?.answer);
    show(
      dialog,
      h(
        "form",
        { oninput, onsubmit },
        h("h2", {}, title),
        h("div.fields", {}, body(values())),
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
