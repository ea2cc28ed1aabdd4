// One node: who holds it, and what it really uses.

import { call, get } from "../api.js";
import { axisOver, chart } from "../chart.js";
import { h } from "../dom.js";
import { byteRate, bytes, count, moment, now, number, percent, place } from "../format.js";
import { describe, devicesOf, grid, stateName } from "../gpus.js";
import { jobTable } from "../job-table.js";
import { badge, button, callout, card, empty, facts, footnotes, heading, jobLink } from "../parts.js";
import { known as said, sentence, stat, table } from "../parts.js";
import { known } from "../session.js";
import { drainButton, quarantine } from "./edits.js";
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

/** @type {(node: string, quarantine: Api<"QuarantineStatus">) => Node} */
function quarantineNotice(node, { gpu, state, source, cause, until }) {
  const subject = gpu == null ? "this node" : `GPU ${gpu}`;
  const end = until ? moment(until) : source === "fault" ? "its fault clears" : "it is released";
  const words = state === "probation" ? "on probation" : state;
  const release = () => call("POST", ["nodes", node, "release"], { body: { gpu } });
  return callout(
    state === "probation" ? "info" : "warning",
    h("span", {}, sentence(`${subject} is ${words} until ${end}: ${cause}`), " "),
    known.me.admin && button(`Release ${subject}`, release),
  );
}

/** @type {(holder: Api<"MapHolder">) => Node} */
const holder = ({ job, name, user, waiting }) =>
  h(
    "div",
    {},
    waiting && "Kept for ",
    user ? [jobLink(job), " ", h("bdi", {}, name), ` · ${user}`] : `${job} · another team's`,
  );

/** @type {(node: Api<"MapNode">, loads: Api<"DeviceLoad">[]) => Child} */
const deviceTable = (node, loads) =>
  node.gpus.length > 0 &&
  table(devicesOf(node), (it) => String(it.number), [
    ["GPU", (it) => it.number],
    ["Held by", (it) => it.holders?.map(holder) ?? h("span.muted", {}, stateName(it.run.state)), "prose"],
    ["Load", (it) => said(percent(it.load)), "number"],
    [
      "Memory",
      ({ number }) => {
        const { memory_used: used, memory_size: size } = loads[number] ?? {};
        return [said(bytes(used)), size != null && h("span.muted.wide", {}, ` of ${bytes(size)}`)];
      },
      "number",
    ],
  ]);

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
      heading(
        [h("span.muted", {}, "Node "), name, " ", badge(node.state)],
        known.me.admin && [drainButton(node), button("Quarantine", () => quarantine(drawn))],
      ),
      node.quarantines?.map((one) => quarantineNotice(name, one)),
      node.foreign
        .filter((process) => process.pid)
        .map(({ gpu, pid, name }) =>
          callout("warning", `GPU ${gpu} is held by process ${pid} (${name}), which is not allot's.`),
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
          deviceTable(drawn, load.devices),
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
