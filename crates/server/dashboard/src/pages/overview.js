// An allocation: how it stands, how it has moved, and its queues.

import { get } from "../api.js";
import { axisOver, chart, stretchesOf } from "../chart.js";
import { h } from "../dom.js";
import { bytes, count, duration, now, number, percent } from "../format.js";
import { bar, card, empty, footnotes, heading, known as said, menu, stat, swatch, table, tabs } from "../parts.js";
import { href } from "../route.js";
import { allocationNamed, colourOf, known } from "../session.js";
import { budgetNotices } from "./budgets.js";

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
  /** @type {[number, string][]} */
  const others = [
    [it.gpus_reserved, "reserved"],
    [it.gpus_closed, "out of use"],
    [it.gpus_quarantined, "quarantined"],
  ];
  const closed = others.map(([gpus, word]) => (gpus ? `, ${number(gpus)} ${word}` : "")).join("");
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
      number(it.jobs_waiting + it.jobs_blocked),
      [
        it.jobs_waiting > 0 && `the longest in line for ${duration(it.longest_wait_seconds)}`,
        it.jobs_blocked > 0 && `${number(it.jobs_blocked)} held or blocked`,
      ]
        .filter(Boolean)
        .join("; "),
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
    it.kind !== "default" ||
    it.figures.cpus + it.figures.jobs_waiting + it.figures.jobs_blocked + it.figures.workers > 0;
  return card(
    "Queues",
    null,
    table(queues.filter(isShown), (it) => it.name, [
      [
        "Queue",
        ({ name }) =>
          h("a", { href: href(["timeline"], { allocation, queue: name }) }, swatch(colourOf(allocation, name)), name),
        "prose",
      ],
      ["Use", use, "stretch wide"],
      [hasGpus ? "GPUs" : "CPUs", owned(hasGpus ? "gpus" : "cpus"), "number"],
      ["Own use", (it) => number(hasGpus ? it.figures.gpus_used : it.figures.cpus_used), "number"],
      hasGpus && ["Lent", owned("gpus_lent"), "number"],
      hasGpus && ["Borrowed", owned("gpus_borrowed"), "number wide"],
      all.gpus_reserved > 0 && ["Reserved", owned("gpus_reserved"), "number wide"],
      hasGpus && ["Free", owned("gpus_free"), "number wide"],
      hasGpus && ["GPU load", (it) => said(percent(it.figures.gpu_load_percent)), "number wide"],
      [
        "Waiting",
        ({ figures: it }) => [
          number(it.jobs_waiting + it.jobs_blocked),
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
      layer("In line", "amber", "line", (it) => it.jobs_waiting),
      layer("Held or blocked", "muted", "dashed", (it) => it.jobs_blocked),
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

/** @type {(rows: Api<"UsageRow">[]) => Child} */
function waste(rows) {
  /** @type {Map<string, {name: string, held: number, idle: number}>} A user has a row for each currency. */
  const users = new Map();
  for (const { name, gpu_hours_used, gpu_hours_wasted = 0 } of rows) {
    const { held = 0, idle = 0 } = users.get(name) ?? {};
    users.set(name, { name, held: held + gpu_hours_used, idle: idle + gpu_hours_wasted });
  }
  const worst = [...users.values()].filter((it) => it.idle > 0).sort((a, b) => b.idle - a.idle);
  return (
    worst.length > 0 &&
    card(
      "GPUs held and idle",
      h("a", { href: href(["usage"], { by: "user" }) }, "This month, in all allocations"),
      table(worst.slice(0, 10), (it) => it.name, [
        ["User", (it) => it.name, "name"],
        ["GPU hours held", (it) => number(it.held), "number"],
        ["Of those idle", (it) => number(it.idle), "number"],
        ["Share", (it) => percent((100 * it.idle) / it.held), "number"],
      ]),
    )
  );
}

/** @typedef {{allocation: Api<"AllocationOverview">, series: Api<"Series">, usage: Api<"UsageRow">[], budgets: Api<"BudgetStatus">[]}} Data */

/** @type {(route: Route, report?: {at: number, rows: Api<"UsageRow">[], budgets: Api<"BudgetStatus">[]}) => Page<Data | undefined>} */
export const overviewPage = ({ query: { allocation: name, range = "hour" } }, report) => ({
  title: "Overview",
  async load() {
    const allocation = allocationNamed(name);
    if (!allocation) return undefined;
    // A month's report is dear, and moves slowly.
    if (!report || now() - report.at > 60_000)
      report = { at: now(), rows: await get(["usage"], { by: "user" }), budgets: await get(["budgets"]) };
    const series = await get(["overview", "history"], { allocation: allocation.name, range });
    return { allocation, series, usage: report.rows, budgets: report.budgets };
  },
  draw(data) {
    if (!data) return [heading("Overview"), noAllocation()];
    const { allocation, series, usage, budgets } = data;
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
      budgetNotices(budgets),
      stats(allocation.figures),
      allocation.queues.length > 0 && queues(allocation),
      waste(usage),
      charts(series, allocation.figures.gpus > 0),
      footnotes(known.overview.unmeasured),
    ];
  },
});
