// A queue's past and its forecast on one axis, and its line.

import { get } from "../api.js";
import { along, chart, nowLine, stretchesOf } from "../chart.js";
import { h } from "../dom.js";
import { count, moment, now, number, size, until } from "../format.js";
import { jobName, startRange, startsIn } from "../job-table.js";
import { card, empty, footnotes, heading, menu, sentence, table, tabs } from "../parts.js";
import { href } from "../route.js";
import { allocationNamed, colourOf } from "../session.js";
import { allocationMenu, noAllocation } from "./overview.js";

/** @type {Record<string, [label: string, seconds: number, history: string]>} */
const RANGES = {
  short: ["10 min", 600, "hour"],
  hour: ["Hour", 3600, "hour"],
  day: ["Day", 86_400, "day"],
  month: ["Month", 31 * 86_400, "month"],
};
const BARS = 12;

/** @type {(timeline: Api<"Timeline">, axis: Axis, figure: "gpus_used" | "jobs_waiting") => Stretch[]} */
const ahead = ({ forecast, horizon }, axis, figure) =>
  forecast.flatMap((prospect, at) => {
    const [from, end] = [Math.max(now(), Date.parse(prospect.at)), forecast[at + 1]?.at ?? horizon];
    const to = end ? Date.parse(end) : axis.to;
    return to > from ? [{ from, to, value: prospect[figure] }] : [];
  });

/** @type {(job: Job, axis: Axis, interruption?: Api<"Interruption">) => Node} */
function lane(job, axis, interruption) {
  /** @type {(look: string, from: number, to: number) => Child} */
  const piece = (look, from, to) =>
    to > axis.from &&
    from < axis.to &&
    h(`i.${look}`, { style: `left: ${along(axis, from)}%; right: ${100 - along(axis, to)}%` });
  const length = job.predicted_run_time ? job.predicted_run_time.median * 1000 : Infinity;
  const [last, range] = [job.attempts.at(-1), job.estimated_start_range];
  const start = job.state === "pending" ? job.estimated_start : last?.started_at;
  const evicted = interruption && Math.max(now(), Date.parse(interruption.evicted_at));
  const restart = interruption?.restarts_at ? Math.max(now(), Date.parse(interruption.restarts_at)) : undefined;
  const fate =
    evicted &&
    ` · evicted ${until(interruption.evicted_at)}, and ${restart ? `restarts ${until(interruption.restarts_at ?? "")}` : "no restart is foreseen"}`;
  return h(
    "div.lane",
    { key: job.id, style: `--colour: ${colourOf(job.allocation, job.queue)}` },
    h("div.who", {}, jobName(job), h("span.muted", {}, ` · ${size(job)}`, fate)),
    h(
      "div.track",
      {},
      piece("waited", Date.parse(job.submitted_at), now()),
      job.attempts
        .slice(-20)
        .map((it) =>
          piece(
            it.borrowed ? "ran.striped" : "ran",
            Date.parse(it.started_at),
            it.ended_at ? Date.parse(it.ended_at) : now(),
          ),
        ),
      range && piece("range", Date.parse(range.earliest), range.latest ? Date.parse(range.latest) : axis.to),
      start && piece("expected", Math.max(now(), Date.parse(start)), evicted ?? Date.parse(start) + length),
      evicted && piece("waited", evicted, restart ?? axis.to),
      restart && piece("expected", restart, restart + length),
    ),
  );
}

/** @type {(timeline: Api<"Timeline">, waiting: number, axis: Axis, colour: string) => Child} */
function lanes({ running, more_running, line, interruptions }, waiting, axis, colour) {
  const next = line.filter((job) => !job.hidden && running.every((it) => it.id !== job.id)).slice(0, BARS);
  const jobs = [...running, ...next];
  const more = [
    more_running > 0 && `${number(more_running)} more running`,
    waiting > next.length && `${number(waiting - next.length)} more waiting`,
  ].filter(Boolean);
  const keys = [
    ["waited", "Waited"],
    ["ran", "Ran"],
    ["ran.striped", "Borrowed"],
    ["expected", "Expected"],
    ["range", "Likely start"],
  ];
  return (
    jobs.length > 0 && [
      h(
        "div.lanes",
        {},
        jobs.map((job) =>
          lane(
            job,
            axis,
            interruptions.find((it) => it.job === job.id),
          ),
        ),
        more.length > 0 && h("div.who.muted", { key: "more" }, `and ${more.join(", and ")}`),
        nowLine(axis),
      ),
      h(
        "div.legend",
        { style: `--colour: ${colour}` },
        keys.map(([look, label]) => h("span", {}, h("span.track", {}, h(`i.${look}`)), label)),
      ),
    ]
  );
}

/** @type {(line: Job[]) => Node} */
const lineTable = (line) =>
  table(line, (job) => job.id, [
    ["#", (job) => line.indexOf(job) + 1, "number"],
    ["Job", (job) => [jobName(job), job.reason && h("div.muted.narrow", {}, sentence(job.reason.message))], "name"],
    ["User", (job) => job.user, "wide"],
    ["Size", size, "wide"],
    ["Priority", (job) => job.priority, "wide"],
    ["Starts", (job) => [startsIn(job), h("div.muted.wide", {}, startRange(job))]],
    ["Why", (job) => job.reason && sentence(job.reason.message), "wide prose"],
  ]);

/** @typedef {{allocation: Api<"AllocationOverview">, queue?: Api<"QueueOverview">, replies: [Api<"Series">, Api<"Timeline">]}} Data */

/** @type {(route: Route) => Page<Data | undefined>} */
export function timelinePage({ query }) {
  const range = query.range && Object.hasOwn(RANGES, query.range) ? query.range : "hour";
  const [, seconds, history] = RANGES[range];
  let chosen = query.queue;
  return {
    title: "Timeline",
    async load() {
      const allocation = allocationNamed(query.allocation);
      if (!allocation) return undefined;
      const demand = (/** @type {Api<"QueueOverview">} */ { figures: it }) =>
        it.jobs_waiting + it.jobs_blocked + it.workers + Math.sign(it.cpus) / 2;
      chosen ??= allocation.queues.toSorted((a, b) => demand(b) - demand(a))[0]?.name;
      const subject = { allocation: allocation.name, queue: chosen };
      /** @type {Data["replies"]} */
      const replies = await Promise.all([
        get(["overview", "history"], { ...subject, range: history }),
        get(["timeline"], subject),
      ]);
      return { allocation, queue: allocation.queues.find((it) => it.name === chosen), replies };
    },
    draw(data) {
      if (!data) return [heading("Timeline"), noAllocation()];
      const {
        allocation,
        queue,
        replies: [series, timeline],
      } = data;
      const axis = { from: now() - seconds * 1000, to: now() + seconds * 1000, now: now() };
      const [colour, waiting] = [colourOf(allocation.name, queue?.name), (queue ?? allocation).figures.jobs_waiting];
      const blocked = (queue ?? allocation).figures.jobs_blocked;
      const all = href(["jobs"], { allocation: allocation.name, queue: queue?.name, state: "pending" });
      /** @type {Layer[]} */
      const gpus = [
        { name: "Own use", colour, style: "area", stretches: stretchesOf(series, (it) => it.gpus_used) },
        { name: "Forecast", colour, style: "faint", stretches: ahead(timeline, axis, "gpus_used") },
      ];
      if (queue?.kind !== "shared") {
        gpus.unshift({
          name: "Size",
          colour: "var(--muted)",
          style: "dashed",
          stretches: stretchesOf(series, (it) => it.gpus),
        });
        gpus.splice(2, 0, {
          name: "Lent",
          colour: "var(--amber)",
          style: "area",
          stretches: stretchesOf(
            series,
            (it) => it.gpus_lent,
            (it) => it.gpus_used,
          ),
        });
      }
      const bars = lanes(timeline, waiting, axis, colour);
      return [
        heading(
          [h("span.muted", {}, "Timeline of "), queue?.name ?? allocation.name],
          allocationMenu(allocation.name),
          menu(
            "Queue",
            "queue",
            allocation.queues.map((it) => it.name),
            queue?.name,
          ),
          tabs(
            "Range",
            "range",
            Object.entries(RANGES).map(([value, [label]]) => [value, label]),
            range,
            { queue: queue?.name },
          ),
        ),
        allocation.figures.gpus > 0 && chart("GPUs", axis, gpus),
        chart(
          "Jobs in line",
          axis,
          [
            {
              name: "Waiting",
              colour: "var(--amber)",
              style: "area",
              stretches: stretchesOf(series, (it) => it.jobs_waiting),
            },
            {
              name: "Forecast",
              colour: "var(--amber)",
              style: "faint",
              stretches: ahead(timeline, axis, "jobs_waiting"),
            },
          ],
          { below: bars },
        ),
        card(
          "The line",
          waiting > timeline.line.length && h("a", { href: all }, `All ${count(waiting, "job")}`),
          timeline.line.length
            ? lineTable(timeline.line)
            : !blocked && empty("Nobody waits", "a job that fits starts at once"),
          blocked > 0 &&
            h(
              "p",
              {},
              h("a", { href: all }, count(blocked, "job")),
              " out of line: held, or waiting for another job, a time or a budget.",
            ),
        ),
        footnotes([
          "the forecast is the scheduler itself, run forward with predicted run times and no new jobs",
          ...(timeline.horizon ? [`it had time to look only as far as ${moment(timeline.horizon)}`] : []),
        ]),
      ];
    },
  };
}
