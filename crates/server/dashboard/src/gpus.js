// Nodes as grids of GPUs. All the marks of one look are one path, so that thousands of nodes stay quick.

import { h } from "./dom.js";
import { count, number, percent, place } from "./format.js";
import { colourOf } from "./session.js";

const ROW = 8;
const PITCH = 10;

/** @type {[Api<"GpuState">, string][]} */
const STATES = [
  ["own", "in use"],
  ["borrowed", "borrowed"],
  ["reserved", "reserved"],
  ["free", "free"],
  ["closed", "draining or down"],
  ["quarantined", "quarantined"],
  ["outside", "held from outside"],
  ["hidden", "another team's"],
];

/** @typedef {Api<"ClusterMap">["queues"]} Queues */

class Drawing {
  /** @type {Map<string, string>[]} The grounds, and the marks on them: paths by class and colour. */
  layers = [new Map(), new Map()];

  /** @param {Queues} queues */
  constructor(queues) {
    this.colours = queues.map((it) => colourOf(it.allocation, it.name));
  }

  /** @type {(look: string, queue: number | null | undefined, path: string) => void} */
  add(look, queue, path) {
    const [layer, key] = [this.layers[look === "tint" || look === "blank" ? 0 : 1], `${look} ${queue ?? -1}`];
    layer.set(key, (layer.get(key) ?? "") + path);
  }

  /** @type {(run: Api<"GpuRun">, x: number, y: number) => void} */
  gpu({ state, owner, borrower, share }, x, y) {
    const square = `M${x} ${y}h9v9h-9z`;
    if (state === "own" && !share) return this.add("solid", borrower ?? owner, square);
    this.add(["closed", "quarantined", "hidden"].includes(state) ? "blank" : "tint", owner, square);
    if (state === "own") this.add("solid", borrower ?? owner, `M${x} ${y + 9}h9v${-9 * (share ?? 1)}h-9z`);
    else if (state === "borrowed") this.add("solid", borrower, `M${x} ${y + 9}h9v-9z`);
    else if (state === "reserved") this.add("dot", null, `M${x + 3} ${y + 3}h3v3h-3z`);
    else if (state === "closed") this.add("cross", null, `M${x + 2} ${y + 2}l5 5m0-5l-5 5`);
    else if (state === "quarantined") this.add("fault", null, `M${x + 2} ${y + 2}l5 5m0-5l-5 5`);
    else if (state === "outside") this.add("dot", null, `M${x + 1} ${y + 3.5}h7v2h-7z`);
  }

  /** A node with no GPUs is a bar of its CPUs. @type {(node: Api<"MapNode">, x: number, y: number) => void} */
  node({ gpus, cpus, cpus_used, queue, state }, x, y) {
    let at = 0;
    for (const run of gpus) {
      for (const end = at + run.count; at < end; at++)
        this.gpu(run, x + (at % ROW) * PITCH, y + Math.floor(at / ROW) * PITCH);
    }
    if (gpus.length) return;
    const strip = (/** @type {number} */ part) => `M${x} ${y + 2}h${(ROW * PITCH - 1) * part}v5H${x}z`;
    this.add(state === "ready" ? "tint" : "blank", queue, strip(1));
    this.add("solid", queue, strip(Math.min(1, cpus_used / (cpus || 1))));
  }

  /** @type {(width: number, height: number, label?: string, more?: Child) => Node} */
  svg(width, height, label, more) {
    const paths = this.layers
      .flatMap((layer) => [...layer])
      .map(([key, d]) => {
        const [look, queue] = key.split(" ");
        return h(`path.${look}`, { d, style: `--colour: ${this.colours[Number(queue)] ?? "var(--queue-none)"}` });
      });
    const spoken = label ? { role: "img", "aria-label": label } : { "aria-hidden": "true" };
    return h("svg.gpus", { viewBox: `0 0 ${width} ${height}`, ...spoken }, paths, more);
  }
}

/** @type {(node: Api<"MapNode">) => number} */
const heightOf = (node) => PITCH * Math.max(1, Math.ceil(node.gpus.reduce((sum, run) => sum + run.count, 0) / ROW));

/** @type {(node: Api<"MapNode">, queues: Queues) => string} */
export function describe({ gpus, cpus, cpus_used }, queues) {
  const name = (/** @type {number} */ at) => place({ allocation: queues[at].allocation, queue: queues[at].name });
  const runs = gpus.map(({ count: devices, state, owner, borrower, share }) => {
    const words = [count(devices, "GPU"), owner != null && `of ${name(owner)}`, share && "partly"];
    words.push(stateName(state), borrower != null && `by ${name(borrower)}`);
    return words.filter(Boolean).join(" ");
  });
  return [...runs, `${number(cpus_used)} of ${count(cpus, "CPU")} held`].join("; ");
}

/** @typedef {Api<"MapDevice"> & {run: Api<"GpuRun">}} Device */

/** @type {(node: Api<"MapNode">) => Device[]} */
export function devicesOf({ gpus, devices = [] }) {
  const runs = gpus.flatMap((run) => Array.from({ length: run.count }, () => run));
  return devices.map((device, at) => ({ ...device, run: runs[at] }));
}

/** @type {(state: Api<"GpuState">) => string} */
export const stateName = (state) => STATES.find((it) => it[0] === state)?.[1] ?? state;

/** @type {(device: Device, at: number) => Child} A GPU's number, and what pointing at it says. */
function label({ number, load, holders = [], run }, at) {
  const jobs = holders.map(({ job, name, user, waiting }) => {
    return `${waiting ? "kept for " : ""}job ${job}${user ? ` (${name}) of ${user}` : " of another team"}`;
  });
  const facts = [stateName(run.state), ...jobs, ...(load == null ? [] : [`load ${percent(load)}`])];
  const [x, y] = [(at % ROW) * PITCH, Math.floor(at / ROW) * PITCH];
  return [
    h("text", { x: x + 0.7, y: y + 3.4, class: run.state === "own" && !run.share && "on-solid" }, number),
    h("rect", { x, y, width: 9, height: 9 }, h("title", {}, `GPU ${number}: ${facts.join(", ")}`)),
  ];
}

/** @type {(node: Api<"MapNode">, queues: Queues) => Node} */
export function grid(node, queues) {
  const drawing = new Drawing(queues);
  drawing.node(node, 0, 0);
  return drawing.svg(ROW * PITCH - 1, heightOf(node) - 1, describe(node, queues), devicesOf(node).map(label));
}

/** @type {(nodes: Api<"MapNode">[], queues: Queues) => Node} */
export function mosaic(nodes, queues) {
  const [drawing, columns, gap] = [new Drawing(queues), 5, 4];
  let y = 0;
  for (let first = 0; first < nodes.length; first += columns) {
    const row = nodes.slice(first, first + columns);
    row.forEach((node, at) => drawing.node(node, at * (ROW * PITCH + gap), y));
    y += Math.max(...row.map(heightOf)) + gap / 2;
  }
  return drawing.svg(columns * (ROW * PITCH + gap) - gap, y);
}

/** @type {(nodes: Api<"MapNode">[]) => Child} */
export function stateKeys(nodes) {
  const isThere = (/** @type {string} */ state) => nodes.some((node) => node.gpus.some((run) => run.state === state));
  return STATES.filter(([state], at) => at < 5 || isThere(state)).map(([state, label]) => {
    const drawing = new Drawing([]);
    drawing.gpu({ count: 1, state }, 0, 0);
    return h("span", {}, drawing.svg(9, 9), label);
  });
}
