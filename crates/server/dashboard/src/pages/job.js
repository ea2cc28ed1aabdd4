// One job: why it stands where it does, its attempts, what it uses, and its log.

import { get } from "../api.js";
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
  tabs,
} from "../parts.js";
import { href } from "../route.js";
import { actions } from "./job-actions.js";

const MEMBERS = 50;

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
    [...job.warnings, ...(job.attempts.at(-1)?.notes ?? [])].map((warning) => callout("warning", sentence(warning))),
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
      "If stopped": job.grace != null && `SIG${job.stop_signal}, and SIGKILL ${duration(job.grace)} later`,
      "Should run for": predicted
        ? predicted.basis !== "time_limit" &&
          `${duration(predicted.median)} (${duration(predicted.low)} to ${duration(predicted.high)})`
        : job.run_time_unknown && `An unknown time, since ${job.run_time_unknown}`,
      Command: job.command.length > 0 && h("code.command", {}, job.command.map(quote).join(" ")),
      Image: job.image,
      Folder: job.workdir,
      Pods: job.pods?.length && some(job.pods, String),
      Variables: job.env_names.join(", "),
      Array: job.array_index != null && jobLink(job.id.split("_")[0]),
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
  const failed = job.attempts.find((it) => it.number === attempt)?.failed_worker;
  /** @type {import("../parts.js").Choice[][]} */
  const [attempts, workers] = [
    job.attempts.map((it) => [String(it.number), `Attempt ${it.number}`]),
    Array.from({ length: job.workers }, (_, at) => [
      String(at),
      `Worker ${at}${at === failed ? ", which failed" : ""}`,
    ]),
  ];
  return card(
    job.array_index == null ? "Log" : `Log of ${job.id}`,
    [
      log.searchBox(),
      attempts.length > 1 && menu("Attempt", "attempt", [["", "Latest attempt"], ...attempts], pinned),
      menu("Worker", "worker", workers, String(worker)),
      button("Download", async () => download(`job-${job.id}-${attempt}-${worker}.log`, await log.whole())),
    ],
    log.draw(),
  );
}

/** @type {(job: Job, members: Job[], state?: string) => Child} */
function memberCard({ id, array }, members, state) {
  if (!array) return null;
  const states = Object.entries(array.states).flatMap((it) =>
    it[0] === "pending" && array.held ? [it, /** @type {const} */ (["held", array.held])] : [it],
  );
  /** @type {import("../parts.js").Choice[]} */
  const choices = states.map(([name, jobs]) => [
    name,
    name === "held" ? `of which ${number(jobs)} held` : `${name.replace("_", " ")} ${number(jobs)}`,
  ]);
  const total = states.find(([name]) => name === state)?.[1] ?? array.size;
  return card(
    "Members",
    tabs("State", "state", [["", `All ${number(array.size)}`], ...choices], state),
    members.length ? jobTable(members) : empty("None", "no member is in that state now"),
    members.length === MEMBERS &&
      total > MEMBERS &&
      h("a", { href: href(["jobs"], { array: id, state }) }, `and ${number(total - MEMBERS)} more`),
  );
}

/** @type {(route: Route) => Page<{job: Job, members: Job[], logged?: Job}>} */
export function jobPage({ path: [, id], query }) {
  /** @type {Log | undefined} */
  let log;
  return {
    title: `Job ${id}`,
    every: 1000,
    async load() {
      /** @type {Job} */
      const job = await get(["jobs", id], { quick: true });
      /** @type {(state: string | undefined, limit: number) => Promise<Job[]>} */
      const inState = async (state, limit) =>
        job.array ? get(["jobs"], { array: id, state, limit, quick: true }) : [];
      const [members, [failed]] = await Promise.all([inState(query.state, MEMBERS), inState("failed,timed_out", 1)]);
      const logged = job.array ? failed : job;
      const attempt = logged?.attempts.find((it) => it.number === Number(query.attempt)) ?? logged?.attempts.at(-1);
      const worker = query.worker ? Number(query.worker) || 0 : (attempt?.failed_worker ?? 0);
      if (!attempt) log = undefined;
      else if (log?.job !== logged.id || log.query.attempt !== attempt.number || log.query.worker !== worker) {
        log = new Log(logged.id, attempt.number, worker);
      }
      await log?.read();
      this.every = job.ended_at ? 10_000 : 1000;
      return { job, members, logged };
    },
    draw({ job, members, logged }) {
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
      return [
        heading(title, actions(job)),
        verdict(job),
        h("div.columns", { key: "about" }, about(job), !job.array && use(job)),
        job.attempts.length > 0 && attemptTable(job.attempts, job.state),
        log && logged && logCard(logged, log, query.attempt),
        memberCard(job, members, query.state),
      ];
    },
  };
}
