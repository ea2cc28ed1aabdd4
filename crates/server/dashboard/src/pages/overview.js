// An allocation: how it stands, how it has moved, and its queues.

import { get } from "../api.js";
import { axisOver, chart, stretchesOf } from "../chart.js";
import { h } from "../dom.js";
import { bytes, count, duration, number, percent } from "../format.js";
import { bar, card, empty, footnotes, heading, known as said, menu, stat, swatch, table, tabs } from "../parts.js";
import { href } from "../route.js";
import { allocationNamed, colourOf, known } from "../session.js";

export const noAllocation = () =>
  h(
    "div.card",
    {},
    empty("You have no allocation", "an administrator binds your workspace to one, with `allot workspace bind`"),
  );

/** @type {(chosen: string) => Child} */
export const allocationMenu = (chosen) =>
  menu(
    "Allocation",
    "allocation",
    known.overview.allocations.map((it) => it.name),
    chosen,
    { queue: null },
  );

/** @type {(it: Api<"Figures">) => Child} */
function stats(it) {
  const partly = it.workers_measured < it.workers && it.workers_measured > 0;
  const closed = it.gpus_closed ? `, ${number(it.gpus_closed)} out of use` : "";
  return h(
    "div.stats",
    { key: "stats" },
    it.gpus > 0
      ? stat("GPUs in use", number(it.gpus_used), `of ${number(it.gpus)}; ${number(it.gpus_free)} free${closed}`)
      : stat(
          "CPUs in use",
          number(it.cpus_used),
          `of ${number(it.cpus)}; ${number(Math.max(0, it.cpus - it.cpus_used))} free`,
        ),
    stat("Jobs running", number(it.jobs_running), count(it.workers, "worker")),
    stat("Notebooks running", number(it.notebooks_running)),
    stat(
      "Waiting",
      number(it.jobs_waiting),
      it.jobs_waiting > 0 && `the longest for ${duration(it.longest_wait_seconds)}`,
    ),
    stat(
      "Memory in use",
      bytes(it.memory_measured_bytes),
      partly
        ? `by ${it.workers_measured} of ${it.workers} workers`
        : `${bytes(it.memory_used_bytes)} held of ${bytes(it.memory_bytes)}`,
    ),
    it.gpus > 0
      ? stat(
          "Mean GPU load",
          percent(it.gpu_load_percent),
          it.gpus_measured
            ? `of ${count(it.gpus_measured, "held GPU")}`
            : it.gpus_used
              ? "not measured"
              : "no GPU is held",
        )
      : stat("CPUs at work", number(it.cpus_measured), "as measured"),
  );
}

/** @type {(allocation: Api<"AllocationOverview">) => Child} */
function queues({ name: allocation, queues, figures: all }) {
  const [hasGpus, isShared] = [all.gpus > 0, (/** @type {Api<"QueueOverview">} */ it) => it.kind === "shared"];
  /** @type {(queue: Api<"QueueOverview">) => Node} */
  function use(queue) {
    const [it, colour] = [queue.figures, colourOf(allocation, queue.name)];
    if (!hasGpus) return bar(it.cpus || all.cpus, [it.cpus_used, colour]);
    return bar(isShared(queue) ? all.gpus : it.gpus, [it.gpus_used, colour], [it.gpus_lent, "var(--amber)", "striped"]);
  }
  /** @type {(figure: keyof Api<"Figures">) => (queue: Api<"QueueOverview">) => Child} */
  const owned = (figure) => (it) => (isShared(it) ? h("span.muted", {}, "–") : number(it.figures[figure]));
  const isShown = (/** @type {Api<"QueueOverview">} */ it) =>
    it.kind !== "default" || it.figures.cpus + it.figures.jobs_waiting > 0;
  return card(
    "Queues",
    null,
    table(queues.filter(isShown), (it) => it.name, [
      [
        "Queue",
        ({ name }) =>
          h("a", { href: href(["timeline"], { allocation, queue: name }) }, swatch(colourOf(allocation, name)), name),
      ],
      ["Use", use, "stretch wide"],
      [hasGpus ? "GPUs" : "CPUs", owned(hasGpus ? "gpus" : "cpus"), "number"],
      ["Own use", (it) => number(hasGpus ? it.figures.gpus_used : it.figures.cpus_used), "number"],
      hasGpus && ["Lent", owned("gpus_lent"), "number"],
      hasGpus && ["Borrowed", owned("gpus_borrowed"), "number wide"],
      hasGpus && ["Free", owned("gpus_free"), "number wide"],
      hasGpus && ["GPU load", (it) => said(percent(it.figures.gpu_load_percent)), "number wide"],
      [
        "Waiting",
        ({ figures: it }) => [
          number(it.jobs_waiting),
          it.gpus_waiting > 0 && h("span.muted.wide", {}, ` for ${count(it.gpus_waiting, "GPU")}`),
        ],
        "number",
      ],
    ]),
  );
}

/** @type {(series: Api<"Series">, hasGpus: boolean) => Child} */
function charts(series, hasGpus) {
  const axis = axisOver(Date.parse(series.from), Date.parse(series.to), series.points[0]?.start);
  /** @type {(name: string, colour: string, style: Layer["style"], ...picks: [import("../chart.js").Pick, import("../chart.js").Pick?]) => Layer} */
  const layer = (name, colour, style, value, base) => ({
    name,
    colour: `var(--${colour})`,
    style,
    stretches: stretchesOf(series, value, base),
  });
  const own = (/** @type {Api<"Figures">} */ it) => Math.max(0, it.gpus_used - it.gpus_lent);
  return h(
    "div.charts",
    { key: "charts" },
    hasGpus &&
      chart("GPUs", axis, [
        layer("Total", "muted", "dashed", (it) => it.gpus),
        layer("Own use", "blue", "area", own),
        layer("Lent", "amber", "area", (it) => it.gpus_lent, own),
      ]),
    chart("Jobs", axis, [
      layer("Running", "blue", "area", (it) => it.jobs_running),
      layer(
        "Notebooks",
        "green",
        "area",
        (it) => it.notebooks_running,
        (it) => it.jobs_running,
      ),
      layer("Waiting", "amber", "line", (it) => it.jobs_waiting),
    ]),
    chart(
      "Memory",
      axis,
      [
        layer("Held", "muted", "dashed", (it) => it.memory_used_bytes),
        layer("Really used", "violet", "area", (it) => it.memory_measured_bytes),
      ],
      { format: bytes, least: 2 ** 20 },
    ),
    hasGpus
      ? chart("Mean GPU load", axis, [layer("Of held GPUs", "green", "area", (it) => it.gpu_load_percent)], {
          format: percent,
          least: 100,
        })
      : chart("CPUs", axis, [
          layer("Held", "muted", "dashed", (it) => it.cpus_used),
          layer("Really used", "green", "area", (it) => it.cpus_measured),
        ]),
  );
}

/** @type {(route: Route) => Page<{allocation: Api<"AllocationOverview">, series: Api<"Series">} | undefined>} */
export const overviewPage = ({ query: { allocation: name, range = "hour" } }) => ({
  title: "Overview",
  async load() {
    const allocation = allocationNamed(name);
    return (
      allocation && { allocation, series: await get(["overview", "history"], { allocation: allocation.name, range }) }
    );
  },
  draw(data) {
    if (!data) return [heading("Overview"), noAllocation()];
    const { allocation, series } = data;
    const ranges = tabs(
      "Range",
      "range",
      [
        ["hour", "Hour"],
        ["day", "Day"],
        ["month", "Month"],
      ],
      range,
    );
    return [
      heading([h("span.muted", {}, "Allocation "), allocation.name], allocationMenu(allocation.name), ranges),
      stats(allocation.figures),
      allocation.queues.length > 0 && queues(allocation),
      charts(series, allocation.figures.gpus > 0),
      footnotes(known.overview.unmeasured),
    ];
  },
});
