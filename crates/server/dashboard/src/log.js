// A worker's log. It is asked for piece by piece, since a browser has few connections to share among its tabs.

import { Refusal, send } from "./api.js";
import { h } from "./dom.js";
import { bytes, count } from "./format.js";
import { button, empty, input, trouble } from "./parts.js";
import { redraw } from "./route.js";
import { Terminal } from "./terminal.js";

const FIRST_BYTES = 2 ** 18;
/** What is read unasked, to fill the page or to follow the job. Progress bars take many bytes for few lines. */
const USUAL_BYTES = 2 ** 23;
const MOST_BYTES = 2 ** 26;
const LINES = 500;

/** @type {(line: import("./terminal.js").Line, number: number) => Node} */
function drawLine({ text, looks }, number) {
  const runs = /[^0]/.test(looks) ? [...looks.matchAll(/0+|1+|2+|3+|4+|5+|6+|7+|8+/g)] : undefined;
  const parts = runs?.map(({ 0: run, index }) =>
    h("span", { class: `ansi-${run[0]}` }, text.slice(index, index + run.length)),
  );
  return h("span", { key: number }, parts ?? text, "\n");
}

export class Log {
  /** @type {ArrayBuffer[]} The bytes from `#start` to `#end`. */
  #pieces = [];
  #start = 0;
  #end = 0;
  #keptBytes = USUAL_BYTES;
  #shownLines = LINES;
  #search = "";
  #terminal = new Terminal();
  #decoder = new TextDecoder();
  /** @type {Promise<unknown>} Reads take turns, since each goes on from the last. */
  #reading = Promise.resolve();
  /** @type {Refusal | undefined} */
  #refusal;

  /** @param {string} job @param {number} attempt @param {number} worker */
  constructor(job, attempt, worker) {
    this.job = job;
    this.path = ["jobs", job, "logs"];
    this.query = { attempt, worker };
  }

  /** @type {(work: () => Promise<void>) => Promise<void>} */
  #inTurn(work) {
    const done = this.#reading.then(work);
    this.#reading = done.catch(() => undefined);
    return done;
  }

  read() {
    return this.#inTurn(async () => {
      if (this.#refusal) return;
      const isFirst = !this.#end;
      try {
        const query = { ...this.query, offset: this.#end, tail: isFirst ? FIRST_BYTES : USUAL_BYTES };
        const response = await send("GET", this.path, { query });
        this.#append(Number(response.headers.get("Allot-Offset")), await response.arrayBuffer());
        if (isFirst) await this.#fill(USUAL_BYTES);
      } catch (error) {
        if (!(error instanceof Refusal && [403, 404].includes(error.status))) throw error;
        this.#refusal = error;
      }
    });
  }

  /** @type {(offset: number, piece: ArrayBuffer) => void} */
  #append(offset, piece) {
    if (offset > this.#end) this.#replay([], offset);
    this.#end = offset + piece.byteLength;
    if (piece.byteLength) this.#pieces.push(piece);
    this.#terminal.write(this.#decoder.decode(piece, { stream: true }));
    if (this.#end - this.#start <= 2 * this.#keptBytes) return;
    let [first, start] = [0, this.#start];
    while (this.#end - start - this.#pieces[first].byteLength >= this.#keptBytes)
      start += this.#pieces[first++].byteLength;
    this.#replay(this.#pieces.slice(first), start);
  }

  /** @type {(pieces: ArrayBuffer[], start: number) => void} */
  #replay(pieces, start) {
    [this.#pieces, this.#start, this.#terminal, this.#decoder] = [pieces, start, new Terminal(), new TextDecoder()];
    for (const piece of pieces) this.#terminal.write(this.#decoder.decode(piece, { stream: true }));
  }

  /** Reads earlier parts, up to so many bytes in all, until there are enough lines or all has been searched. */
  async #fill(/** @type {number} */ most) {
    const needsMore = () => this.#search || this.#terminal.lines.length <= this.#shownLines;
    while (this.#start > 0 && this.#end - this.#start < most && needsMore()) {
      const offset = Math.max(0, this.#end - Math.min(most, 4 * Math.max(FIRST_BYTES, this.#end - this.#start)));
      const query = { ...this.query, offset, length: this.#start - offset };
      const piece = await (await send("GET", this.path, { query, isDownload: most > USUAL_BYTES })).arrayBuffer();
      this.#keptBytes = Math.max(this.#keptBytes, this.#end - offset);
      this.#replay([piece, ...this.#pieces], offset);
    }
  }

  async whole() {
    return (await send("GET", this.path, { query: this.query, isDownload: true })).blob();
  }

  searchBox() {
    /** @type {(event: Event) => Promise<void>} */
    const oninput = async ({ target }) => {
      this.#search = /** @type {HTMLInputElement} */ (target).value.toLowerCase();
      redraw();
      // The footnote says how much has been searched, should this fail.
      await this.#inTurn(() => this.#fill(MOST_BYTES)).catch(() => undefined);
      redraw();
    };
    const key = `search ${this.job} ${JSON.stringify(this.query)}`;
    return input("find", {
      key,
      type: "search",
      placeholder: "Find in the log",
      "aria-label": "Find in the log",
      oninput,
    });
  }

  draw() {
    if (this.#refusal) return h("div.empty", {}, trouble(this.#refusal));
    if (!this.#end) return empty("No output", "what the job prints appears here");
    const { lines } = this.#terminal;
    // A line that was cut at its start may begin within an escape.
    const first = this.#start > 0 && lines.length > 2 ? 1 : 0;
    const found = [];
    for (let number = first; number < lines.length - (lines.at(-1)?.text ? 0 : 1); number++) {
      if (!this.#search || lines[number].text.toLowerCase().includes(this.#search)) found.push(number);
    }
    const isAllRead = this.#start === 0 || this.#end - this.#start >= MOST_BYTES;
    const earlier = () => {
      this.#shownLines += 4 * LINES;
      return this.#inTurn(() => this.#fill(MOST_BYTES));
    };
    const scope = this.#start ? `the last ${bytes(this.#end - this.#start)}` : "the whole log";
    return [
      (found.length > this.#shownLines || !isAllRead) && button("Show earlier lines", earlier, "quiet"),
      h(
        "div.log",
        { key: JSON.stringify(this.query), tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" },
        h(
          "pre",
          {},
          found.slice(-this.#shownLines).map((number) => drawLine(lines[number], number)),
        ),
      ),
      this.#search
        ? h("p.footnote", {}, `${count(found.length, "line")} found in ${scope}.`)
        : this.#start > 0 && isAllRead && h("p.footnote", {}, `This is ${scope}. The download has it all.`),
    ];
  }
}
