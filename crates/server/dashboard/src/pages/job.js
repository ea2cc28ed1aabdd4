// One job: why it stands where it does, its attempts, what it uses, and its log.

import { call, get } from "../api.js";
import { openDialog } from "../dialog.js";
import { download, h } from "../dom.js";
import { bytes, count, duration, moment, number, percent, place, since, size } from "../format.js";
import { jobBadge, jobTable, startRange, startsIn } from "../job-table.js";
import { Log } from "../log.js";
import {
  badge,
  bar,
  button,
  callout,
  card,
  empty,
  facts,
  heading,
  jobLink,
  known as said,
  menu,
  nodeLink,
  sentence,
  some,
  table,
} from "../parts.js";
import { href } from "../route.js";
import { known } from "../session.js";

/** @type {(job: Job) => Child} */
function actions(job) {
  const [path, isOwn, isHeld] = [["jobs", job.id], job.user === known.me.name, job.reason?.code === "held"];
  const mayControl =
    isOwn || known.me.admin || known.overview.allocations.some((it) => it.name === job.allocation && it.manageable);
  const cancel = () =>
    openDialog({
      title: `Cancel job ${job.id}?`,
      verb: "Cancel the job",
      isDangerous: true,
      body: () =>
        h(
          "p",
          {},
          job.state === "pending"
            ? "It leaves the line for good."
            : "It is told to stop, and is killed once its grace is over.",
        ),
      act: () => call("POST", [...path, "cancel"]),
    });
  async function resubmit() {
    /** @type {Job} */
    const copy = await call("POST", [...path, "resubmit"]);
    location.assign(href(["jobs", copy.id]));
  }
  return [
    mayControl &&
      job.state === "pending" &&
      button(isHeld ? "Release" : "Hold", () => call("PATCH", path, { body: { hold: !isHeld } })),
    isOwn && job.kind === "job" && !job.pods?.length && button("Resubmit", resubmit),
    mayControl && !job.ended_at && button("Cancel", cancel, "danger"),
  ];
}

/** @type {(job: Job) => Child} */
function verdict(job) {
  const { reason, estimated_start_basis: basis, estimated_victims: victims = [] } = job;
  const [range, isWaiting] = [startRange(job), job.state === "pending" && reason?.code !== "held"];
  return h(
    "div.notices",
    { key: "verdict" },
    reason &&
      callout(
        ["failed", "timed_out"].includes(job.state) ? "warning" : "info",
        isWaiting &&
          h(
            "p",
            {},
            h("strong", {}, job.estimated_start ? ["Starts ", startsIn(job)] : "Its start is unknown"),
            range && ` (${range})`,
            ". ",
            basis && sentence(basis),
            victims.length > 0 && [" It would evict ", some(victims, jobLink), "."],
          ),
        h("p", {}, sentence(reason.message.replace(/; in its way: [^;]*/, ""))),
        reason.blockers.length > 0 && h("p", {}, "In its way: ", some(reason.blockers, jobLink)),
      ),
    job.warnings.map((warning) => callout("warning", sentence(warning))),
  );
}

/** @type {(job: Job) => Node} */
function about(job) {
  const [{ predicted_run_time: predicted }, { allocation, queue }] = [job, job];
  const quote = (/** @type {string} */ word) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
  return card(
    "About",
    null,
    facts({
      Description: job.description,
      User: `${job.user}, in workspace ${job.workspace}`,
      Queue: [
        h("a", { href: href(["timeline"], { allocation, queue }) }, place(job)),
        job.priority && `, priority ${job.priority}`,
      ],
      Size: [size(job), job.gpus > 0 && `, ${count(job.cpus, "CPU")}`, job.memory > 0 && `, ${bytes(job.memory)}`],
      Submitted: moment(job.submitted_at),
      Ended: job.ended_at && [moment(job.ended_at), job.exit_code != null && `, with exit code ${job.exit_code}`],
      "Time limit": job.time_limit && [
        duration(job.time_limit),
        job.warn_before != null && `, warned ${duration(job.warn_before)} before`,
        job.max_requeues != null && `, requeued up to ${count(job.max_requeues, "time")}`,
      ],
      "Stopped with": job.grace != null && `SIG${job.stop_signal}, and SIGKILL ${duration(job.grace)} later`,
      "Should run for": predicted
        ? predicted.basis !== "time_limit" &&
          `${duration(predicted.median)} (${duration(predicted.low)} to ${duration(predicted.high)})`
        : job.run_time_unknown && `An unknown time, since ${job.run_time_unknown}`,
      Command: job.command.length > 0 && h("code.command", {}, job.command.map(quote).join(" ")),
      Image: job.image,
      Folder: job.workdir,
      Pods: job.pods?.length && some(job.pods, String),
      "Copy of": job.copy_of && jobLink(job.copy_of),
      Master: job.parent && jobLink(job.parent),
      Children: job.master && h("a", { href: href(["jobs"], { parent: job.id }) }, "List them"),
    }),
  );
}

/** @type {(job: Job) => Node} */
function use({ measured_use: used, cpus, memory, gpus, suggestions = [], attempts }) {
  /** @type {(label: string, text: string, of: string, whole: number, amount?: number | null) => Node} */
  const meter = (label, text, of, whole, amount) =>
    h(
      "div.meter",
      {},
      h("span", {}, label),
      h("span", {}, said(text), h("span.muted", {}, of)),
      bar(whole, [amount ?? 0, "var(--blue)"]),
    );
  return card(
    "Use against request",
    used && h("span.muted", {}, `over ${duration(used.watched)}`),
    attempts.length
      ? [
          meter("Mean CPUs", number(used?.mean_cpus), ` of ${number(cpus)}`, cpus, used?.mean_cpus),
          meter("Peak CPUs", number(used?.peak_cpus), ` of ${number(cpus)}`, cpus, used?.peak_cpus),
          meter(
            "Peak memory",
            bytes(used?.peak_memory),
            memory ? ` of ${bytes(memory)}` : ", none asked for",
            memory,
            used?.peak_memory,
          ),
          gpus > 0 && meter("Mean GPU load", percent(used?.gpu_load), "", 100, used?.gpu_load),
          suggestions.map((it) => callout("info", "Next time ask for ", it, ".")),
        ]
      : empty("Nothing yet", "its use is measured once it runs"),
  );
}

/** @type {(attempts: Job["attempts"], state: string) => Node} */
const attemptTable = (attempts, state) =>
  card(
    "Attempts",
    attempts.length > 20 && h("span.muted", {}, "The last 20"),
    table(attempts.slice(-20).reverse(), (it) => String(it.number), [
      ["#", (it) => it.number, "number"],
      ["Outcome", (it) => badge(it.outcome ?? state)],
      ["Started", (it) => moment(it.started_at), "wide"],
      ["Ran for", (it) => since(it.started_at, it.ended_at)],
      [
        "Where",
        (it) => [some([...new Set(it.workers.map((worker) => worker.node))], nodeLink, 4), it.borrowed && ", borrowed"],
        "wide",
      ],
      [
        "Why it ended",
        (it) => (it.evicted_by ? ["Evicted by job ", jobLink(it.evicted_by)] : it.cause && sentence(it.cause)),
        "prose",
      ],
    ]),
  );

/** @type {(job: Job, log: Log, pinned?: string) => Node} */
function logCard(job, log, pinned) {
  const { attempt, worker } = log.query;
  /** @type {import("../parts.js").Choice[][]} */
  const [attempts, workers] = [
    job.attempts.map((it) => [String(it.number), `Attempt ${it.number}`]),
    Array.from({ length: job.workers }, (_, at) => [String(at), `Worker ${at}`]),
  ];
  return card(
    "Log",
    [
      attempts.length > 1 && menu("Attempt", "attempt", [["", "Latest attempt"], ...attempts], pinned),
      menu("Worker", "worker", workers, String(worker)),
      button("Download", async () => download(`job-${job.id}-${attempt}-${worker}.log`, await log.whole())),
    ],
    log.draw(),
  );
}

/** @type {(route: Route) => Page<{job: Job, members: Job[]}>} */
export function jobPage({ path: [, id], query }) {
  /** @type {Log | undefined} */
  let log;
  return {
    title: `Job ${id}`,
    every: 1000,
    async load() {
      /** @type {Job} */
      const job = await get(["jobs", id], { quick: true });
      const attempt = Number(query.attempt) || job.attempts.at(-1)?.number;
      if (attempt && attempt !== log?.query.attempt) log = new Log(id, attempt, Number(query.worker) || 0);
      await log?.read();
      this.every = job.ended_at ? 10_000 : 1000;
      return { job, members: job.array ? await get(["jobs"], { array: id, limit: 50, quick: true }) : [] };
    },
    draw({ job, members }) {
      const title = [h("span.muted", {}, `Job ${job.id} `), h("bdi", {}, job.name), " ", jobBadge(job)];
      if (job.hidden) {
        return [
          heading(title),
          h(
            "div.card",
            {},
            empty("Another team's job", `it asks for ${size(job)} in allocation \`${job.allocation}\``),
          ),
        ];
      }
      const states = Object.entries(job.array?.states ?? {})
        .map(([state, jobs]) => `${jobs} ${state}`)
        .join(", ");
      return [
        heading(title, actions(job)),
        verdict(job),
        h("div.columns", { key: "about" }, about(job), !job.array && use(job)),
        job.array && card("Members", h("a", { href: href(["jobs"], { array: id }) }, states), jobTable(members)),
        job.attempts.length > 0 && attemptTable(job.attempts, job.state),
        log && logCard(job, log, query.attempt),
      ];
    },
  };
}
