// One node: who holds it, and what it really uses.

import { get } from "../api.js";
import { axisOver, chart } from "../chart.js";
import { h } from "../dom.js";
import { byteRate, bytes, count, now, number, percent, place } from "../format.js";
import { describe, grid } from "../gpus.js";
import { jobTable } from "../job-table.js";
import { badge, bar, callout, card, empty, facts, footnotes, heading, known as said, stat, table } from "../parts.js";
import { known } from "../session.js";
import { drainButton } from "./edits.js";
import { mapLegend } from "./map.js";

/** @type {(node: Api<"NodeStatus">, load: Api<"NodeLoad">) => Node} */
function charts(node, { points, step }) {
  const axis = axisOver(now() - 3_600_000, now(), points[0]?.at);
  /** @type {(name: string, colour: string, figure: keyof Api<"MachineLoad">, style?: Layer["style"]) => Layer} */
  function layer(name, colour, figure, style = "area") {
    const stretches = points.flatMap((point, at) => {
      const [from, value] = [Date.parse(point.at), point[figure]];
      const next = points[at + 1] ? Date.parse(points[at + 1].at) : axis.to;
      return value == null ? [] : [{ from, to: next - from < 3000 * step ? next : from + 1000 * step, value }];
    });
    return { name, colour: `var(--${colour})`, style, stretches };
  }
  return h(
    "div.charts",
    { key: "charts" },
    chart("CPUs at work", axis, [layer("CPUs", "blue", "cpus")], { least: node.pretend ? 1 : node.cpus }),
    chart("Memory in use", axis, [layer("Memory", "violet", "memory")], {
      format: bytes,
      least: node.pretend ? 2 ** 20 : node.memory,
    }),
    !node.pretend && [
      node.gpus > 0 && chart("GPU load", axis, [layer("Mean", "green", "gpu_load")], { format: percent, least: 100 }),
      chart("Network", axis, [layer("Received", "blue", "received"), layer("Sent", "amber", "sent", "line")], {
        format: byteRate,
        least: 2048,
      }),
      chart("Disk", axis, [layer("Size", "muted", "disk_size", "dashed"), layer("Used", "amber", "disk_used")], {
        format: bytes,
        least: 2 ** 20,
      }),
    ],
  );
}

/** @type {(devices: Api<"DeviceLoad">[]) => Child} */
const deviceTable = (devices) =>
  devices.length > 0 &&
  table(
    devices.map((it, index) => ({ ...it, index })),
    (it) => String(it.index),
    [
      ["GPU", (it) => it.index],
      ["Use", (it) => it.load != null && bar(100, [it.load, "var(--green)"]), "stretch"],
      ["Load", (it) => said(percent(it.load)), "number"],
      [
        "Memory",
        (it) => [
          said(bytes(it.memory_used)),
          it.memory_size != null && h("span.muted", {}, ` of ${bytes(it.memory_size)}`),
        ],
        "number",
      ],
    ],
  );

/** @type {(route: Route) => Page<[Api<"NodeStatus">, Api<"NodeLoad">, Api<"ClusterMap">, Job[]]>} */
export const nodePage = ({ path: [, name] }) => ({
  title: `Node ${name}`,
  load: () =>
    Promise.all([
      get(["nodes", name]),
      get(["nodes", name, "load"]),
      get(["map"], { node: name }),
      get(["jobs"], { node: name }),
    ]),
  draw([node, load, map, jobs]) {
    const [it, drawn, others] = [load.now, map.groups[0].nodes[0], node.jobs.length - jobs.length];
    return [
      heading([h("span.muted", {}, "Node "), name, " ", badge(node.state)], known.me.admin && drainButton(node)),
      node.foreign.map((process) =>
        callout(
          "warning",
          process.pid
            ? `GPU ${process.gpu} is held by process ${process.pid} (${process.name}), which is not allot's.`
            : `GPU ${process.gpu} cannot be used, since ${process.name}.`,
        ),
      ),
      h(
        "div.stats",
        { key: "stats" },
        stat("CPUs at work", number(it.cpus), `${number(node.used.cpus)} held of ${number(node.cpus)}`),
        stat("Memory in use", bytes(it.memory), `${bytes(node.used.memory)} held of ${bytes(node.memory)}`),
        node.gpus > 0 &&
          stat("GPU load", percent(it.gpu_load), `${number(node.used.gpus)} held of ${number(node.gpus)}`),
        stat("Disk in use", bytes(it.disk_used), it.disk_size != null && `of ${bytes(it.disk_size)}`),
        stat("Network in", byteRate(it.received)),
        stat("Network out", byteRate(it.sent)),
      ),
      h(
        "div.columns",
        { key: "about" },
        card(
          node.gpus ? "GPUs" : "CPUs",
          h("span.muted", {}, node.gpu_model),
          h("div.portrait", { title: describe(drawn, map.queues) }, grid(drawn, map.queues)),
          mapLegend(map, [drawn]),
          deviceTable(load.devices),
        ),
        card(
          "About",
          null,
          facts({
            "Belongs to": node.slices.map((slice) =>
              h(
                "div",
                {},
                place(slice),
                slice.size.gpus > 0 && h("span.muted", {}, ` · ${count(slice.size.gpus, "GPU")}`),
              ),
            ),
            Kind: node.pretend && "pretend",
            Region: node.region,
            Speed: number(node.measured_speed ?? node.speed),
            Labels:
              Object.keys(node.labels).length > 0 &&
              Object.entries(node.labels).map(([key, value]) => h("code.chip", {}, `${key}=${value}`)),
            Taints: node.taints?.join(", "),
          }),
        ),
      ),
      card(
        "Jobs here",
        others > 0 && h("span.muted", {}, `and ${others} more`),
        jobs.length
          ? jobTable(jobs)
          : empty(
              others ? "None of yours" : "Idle",
              others ? "other teams' jobs hold room here" : "no job holds room here",
            ),
      ),
      charts(node, load),
      footnotes(load.unmeasured),
    ];
  },
});
