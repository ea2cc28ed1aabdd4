// Figures over time. Where nothing is known, nothing is drawn.

import { h } from "./dom.js";
import { CLOCK, DAY, UNKNOWN, bytes, byteRate, moment, now, number } from "./format.js";
import { known } from "./parts.js";
import { redraw } from "./route.js";

const MINUTE = 60_000;
const TICKS = [2, 5, 15, 30, 60, 180, 360, 720, 1440, 2880, 10_080, 20_160].map((minutes) => minutes * MINUTE);
const SIDE = 1000;

/**
 * How far along its axis the pointer is. All charts show it.
 * @type {number | undefined}
 */
let cursor;

/**
 * In percent of the axis.
 * @type {(axis: Axis, time: number) => number}
 */
export const along = ({ from, to }, time) => Math.max(0, Math.min(100, (100 * (time - from)) / (to - from)));

/** @type {(axis: Axis) => Child} */
export const nowLine = (axis) => axis.now && h("i.now", { style: `left: ${along(axis, axis.now)}%` });

/** @type {(axis: Axis) => Node} */
function timeLabels(axis) {
  const step = TICKS.find((it) => (axis.to - axis.from) / it <= 6) ?? TICKS[TICKS.length - 1];
  const offset = new Date(axis.from).getTimezoneOffset() * MINUTE;
  const labels = [];
  // A time has its date wherever that differs from the label before it, or on a short axis from today's.
  let day = axis.to - axis.from > 3 * 60 * MINUTE || step > 15 * MINUTE ? "" : DAY.format(now());
  for (let time = Math.ceil((axis.from - offset) / step) * step + offset; time < axis.to; time += step) {
    const [left, date] = [along(axis, time), DAY.format(time)];
    if (left <= 3 || left >= 96) continue;
    const text = step >= 1440 * MINUTE ? date : [CLOCK.format(time), date !== day && h("b", {}, date)];
    labels.push(h("span", { style: `left: ${left}%` }, text));
    day = date;
  }
  return h("div.times", {}, labels);
}

/**
 * A top whose half is a round figure too.
 * @type {(most: number, base: number) => number}
 */
function roundTop(most, base) {
  const unit = base ** Math.floor(Math.log(most) / Math.log(base));
  const steps = base === 2 ? [1, 1.5, 2] : [1, 2, 4, 6, 8, 10];
  return unit * (steps.find((step) => step * unit >= most) ?? base);
}

/** @type {(layer: Layer, axis: Axis, top: number) => Child} */
function paths({ stretches, colour, style }, axis, top) {
  const x = (/** @type {number} */ time) => ((along(axis, time) * SIDE) / 100).toFixed(1);
  const y = (/** @type {number} */ value) => (SIDE * (1 - value / top)).toFixed(1);
  let [line, area, end] = ["", "", NaN];
  for (const { from, to, value, base = 0 } of stretches.filter((it) => it.to > axis.from && it.from < axis.to)) {
    // The edge of an empty layer would hide that of the one below.
    const isSeen = value > 0 || !base;
    if (isSeen) line += `${from === end ? "V" : `M${x(from)} `}${y(base + value)}H${x(to)}`;
    area += `M${x(from)} ${y(base)}V${y(base + value)}H${x(to)}V${y(base)}z`;
    end = isSeen ? to : NaN;
  }
  const look = { style: `--colour: ${colour}` };
  return [
    ["area", "faint"].includes(style) && h(`path.fill.${style}`, { d: area, ...look }),
    h(`path.edge.${style}`, { d: line, ...look }),
  ];
}

/** @type {(fraction: number | undefined) => void} */
function moveCursor(fraction) {
  cursor = fraction === undefined ? undefined : Math.max(0, Math.min(0.9999, fraction));
  redraw();
}

export const forgetCursor = () => void (cursor = undefined);

/** @type {(event: PointerEvent) => void} */
function point({ clientX, currentTarget }) {
  const { left, width } = /** @type {Element} */ (currentTarget).getBoundingClientRect();
  moveCursor((clientX - left) / width);
}

/** @type {import("./dom.js").Attributes} */
const POINTING = {
  onpointermove: point,
  onpointerdown: point,
  onkeydown({ key }) {
    if (key === "ArrowLeft" || key === "ArrowRight") moveCursor((cursor ?? 1) + (key === "ArrowLeft" ? -0.02 : 0.02));
  },
  // A finger leaves as soon as it is lifted.
  onpointerleave: ({ pointerType }) => pointerType === "touch" || moveCursor(undefined),
  onblur: () => moveCursor(undefined),
};

/**
 * @param {string} title
 * @param {Axis} axis
 * @param {Layer[]} layers
 * @param {{format?: typeof number, least?: number, below?: Child}} options `least` is the lowest top.
 */
export function chart(title, axis, layers, { format = number, least = 2, below } = {}) {
  const all = layers.flatMap((layer) => layer.stretches).filter((it) => it.to > axis.from && it.from < axis.to);
  const most = all.reduce((most, it) => Math.max(most, it.value + (it.base ?? 0)), least || 1);
  const top = roundTop(most, format === bytes || format === byteRate ? 2 : 10);
  const time = cursor === undefined ? undefined : axis.from + cursor * (axis.to - axis.from);
  const legend = layers.map(({ name, colour, style, stretches }) => {
    const at = time === undefined ? undefined : stretches.find((it) => it.from <= time && time < it.to);
    const value = time !== undefined && h("b", {}, known(at ? format(at.value) : UNKNOWN));
    return h("span", {}, h(`i.key.${style}`, { style: `--colour: ${colour}` }), name, value);
  });
  return h(
    "figure.chart",
    { key: title },
    h("figcaption", {}, h("h2", {}, title), time !== undefined && h("span.muted", {}, moment(time))),
    h(
      "div.frame",
      {},
      h(
        "div.values",
        {},
        [top, top / 2, 0].map((value) => h("span", {}, format(value))),
      ),
      h(
        "div.plot",
        { tabindex: 0, role: "img", "aria-label": `${title}; the arrow keys move through time`, ...POINTING },
        h(
          "svg",
          { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" },
          layers.map((it) => paths(it, axis, top)),
        ),
        !all.length && h("span.nothing", {}, "Not measured"),
        nowLine(axis),
        cursor !== undefined && h("i.cursor", { style: `left: ${cursor * 100}%` }),
      ),
      timeLabels(axis),
    ),
    h("div.legend", {}, legend),
    below,
  );
}

/** @typedef {(figures: Api<"Figures">) => number | null | undefined} Pick */

/** @type {(series: Api<"Series">, value: Pick, base?: Pick) => Stretch[]} */
export const stretchesOf = (series, value, base) =>
  series.points.flatMap(({ start, covered, figures }, at) => {
    const [begins, step, amount] = [Date.parse(start), series.step * 1000, value(figures)];
    const ends = Math.min(begins + step, Date.parse(series.to));
    // A server ran for only a part of the step. That part adjoins the step before, if one ran in that too.
    const missing = Math.max(0, ends - begins - covered * 1000);
    const isResumed = at === series.points.length - 1 || Date.parse(series.points[at - 1]?.start) !== begins - step;
    const [from, to] =
      missing < 10_000 ? [begins, ends] : isResumed ? [begins + missing, ends] : [begins, ends - missing];
    return amount == null ? [] : [{ from, to, value: amount, base: base?.(figures) ?? 0 }];
  });

/**
 * A short history fills more of the width than its share.
 * @type {(from: number, to: number, first: string | undefined) => Axis}
 */
export const axisOver = (from, to, first) => ({
  from: Math.max(from, Math.min(first ? Date.parse(first) : to, to - (to - from) / 12)),
  to,
});
