// A worker's log. It is asked for piece by piece, since a browser has few connections to share among its tabs.

import { Refusal, send } from "./api.js";
import { h } from "./dom.js";
import { empty, trouble } from "./parts.js";

const KEPT = 200_000;
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\n]*\x07)/g;

/**
 * Without colours, and with only the last state of a line that is written over, as a progress bar is.
 * @type {(text: string) => string}
 */
const plain = (text) =>
  text
    .replace(ESCAPES, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");

export class Log {
  /** @type {string[]} Whole lines, as they came, so that adding more leaves a selection alone. */
  #pieces = [];
  #rest = "";
  #offset = 0;
  #isCut = false;
  #decoder = new TextDecoder();
  #isReading = false;
  /** @type {Refusal | undefined} */
  #refusal;

  /** @param {string} job @param {number} attempt @param {number} worker */
  constructor(job, attempt, worker) {
    this.path = ["jobs", job, "logs"];
    this.query = { attempt, worker };
  }

  async read() {
    if (this.#refusal || this.#isReading) return;
    this.#isReading = true;
    try {
      const response = await send("GET", this.path, { query: { ...this.query, offset: this.#offset, tail: KEPT } });
      this.#add(Number(response.headers.get("Allot-Offset")), await response.arrayBuffer());
    } catch (error) {
      if (!(error instanceof Refusal && [403, 404].includes(error.status))) throw error;
      this.#refusal = error;
    } finally {
      this.#isReading = false;
    }
  }

  /** @type {(start: number, bytes: ArrayBuffer) => void} */
  #add(start, bytes) {
    if (start > this.#offset) [this.#pieces, this.#rest, this.#isCut] = [[], "", true];
    this.#offset = start + bytes.byteLength;
    const text = this.#rest + this.#decoder.decode(bytes.slice(-KEPT), { stream: true });
    const end = text.lastIndexOf("\n") + 1;
    if (end) this.#pieces.push(plain(text.slice(0, end)));
    this.#rest = text.slice(end).slice(-KEPT);
    if (this.#pieces.length > 1000 || this.#pieces.reduce((sum, it) => sum + it.length, 0) > 2 * KEPT) {
      const all = this.#pieces.join("");
      [this.#pieces, this.#isCut] = [[all.slice(-KEPT)], this.#isCut || all.length > KEPT];
    }
  }

  async whole() {
    return (await send("GET", this.path, { query: this.query })).blob();
  }

  draw() {
    if (this.#refusal) return h("div.empty", {}, trouble(this.#refusal));
    if (!this.#offset) return empty("No output", "what the job prints appears here");
    return [
      h(
        "div.log",
        { key: JSON.stringify(this.query), tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" },
        h("pre", {}, this.#pieces, plain(this.#rest)),
      ),
      this.#isCut && h("p.footnote", {}, "This is only the end of it. The download has it all."),
    ];
  }
}
