// Text as a terminal would show it: progress bars that write over themselves, nested ones, and colours.

/* eslint-disable no-control-regex */

// A control sequence, a string such as a title, any other escape, or a control character but a tab.
const CONTROL =
  /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|[\0-\x08\n-\x1f\x7f]/g;
const UNFINISHED = /\x1b(\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]*)$/;
/** The cursor moves no further at once. */
const FURTHEST = 1000;
const PLAIN = "0";

/** @typedef {{text: string, looks: string}} Line `looks` has a digit for each character: 0, or 1 more than its colour. */

export class Terminal {
  /** @type {Line[]} */
  lines = [{ text: "", looks: "" }];
  #row = 0;
  #column = 0;
  #look = PLAIN;
  #unfinished = "";

  /** @param {string} more */
  write(more) {
    const all = this.#unfinished + more;
    this.#unfinished = UNFINISHED.exec(all.slice(-4200))?.[0] ?? "";
    const text = all.slice(0, all.length - this.#unfinished.length);
    let at = 0;
    for (const { 0: whole, 1: parameters, 2: command, index } of text.matchAll(CONTROL)) {
      this.#print(text.slice(at, index));
      at = index + whole.length;
      if (command) this.#obey(command, parameters.split(";").map(Number));
      else if (whole === "\n") this.#move(this.#row + 1, 0);
      else if (whole === "\r") this.#column = 0;
      else if (whole === "\b") this.#move(this.#row, this.#column - 1);
    }
    this.#print(text.slice(at));
  }

  /** @param {string} text */
  #print(text) {
    if (!text) return;
    const [line, from, to] = [this.lines[this.#row], this.#column, this.#column + text.length];
    /** @type {(old: string, fresh: string, blank: string) => string} */
    const over = (old, fresh, blank) =>
      from === old.length ? old + fresh : old.slice(0, from).padEnd(from, blank) + fresh + old.slice(to);
    line.text = over(line.text, text, " ");
    line.looks = over(line.looks, this.#look.repeat(text.length), PLAIN);
    this.#column = to;
  }

  /** @type {(row: number, column: number) => void} */
  #move(row, column) {
    [this.#row, this.#column] = [Math.max(0, Math.min(row, this.lines.length)), Math.max(0, column)];
    this.lines[this.#row] ??= { text: "", looks: "" };
  }

  /**
   * What would clear the screen or jump about on it is passed over, since a log should lose nothing to that.
   * @type {(command: string, numbers: number[]) => void}
   */
  #obey(command, numbers) {
    const [row, column, count] = [this.#row, this.#column, Math.min(numbers[0] || 1, FURTHEST)];
    const [line, mode] = [this.lines[row], numbers[0]];
    if (command === "A") this.#move(row - count, column);
    else if (command === "B") this.#move(row + count, column);
    else if (command === "C") this.#move(row, column + count);
    else if (command === "D") this.#move(row, column - count);
    else if (command === "E") this.#move(row + count, 0);
    else if (command === "F") this.#move(row - count, 0);
    else if (command === "G") this.#move(row, count - 1);
    else if (command === "m") this.#colour(numbers);
    else if (command === "K" && mode === 1) line.text = " ".repeat(column) + line.text.slice(column);
    else if (command === "K" || (command === "J" && mode === 0)) {
      const kept = mode === 2 ? 0 : column;
      [line.text, line.looks] = [line.text.slice(0, kept), line.looks.slice(0, kept)];
      if (command === "J") this.lines.length = row + 1;
    }
  }

  /** @param {number[]} numbers */
  #colour(numbers) {
    for (let at = 0; at < numbers.length; at++) {
      const code = numbers[at];
      if (code === 0 || code === 38 || code === 39) this.#look = PLAIN;
      else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) this.#look = String((code % 10) + 1);
      if (code === 38 || code === 48) at += numbers[at + 1] === 5 ? 2 : 4;
    }
  }
}
