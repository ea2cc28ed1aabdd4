// What can be done to a job or an array.

import { Refusal, call, get, newKey } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { count, duration } from "../format.js";
import { button, field, input, jobLink, select, some, words } from "../parts.js";
import { href } from "../route.js";
import { known } from "../session.js";
import { evictions, prioritiesIn } from "./submit.js";

/** @typedef {import("../dialog.js").Values} Values */

/** @type {(job: Job) => {waiting: number, held: number, running: number}} An array's members, or the job itself. */
function tally({ array, state, reason }) {
  const states = array?.states ?? { [state]: 1 };
  const running = (states.starting ?? 0) + (states.running ?? 0);
  return { waiting: states.pending ?? 0, held: array?.held ?? Number(reason?.code === "held"), running };
}

/** @type {(job: Job) => void} */
function cancel({ id, array }) {
  /** @type {(answer?: [Job, string[]]) => Child} */
  const draw = (answer) =>
    answer && [
      fate(answer[0]),
      answer[1].length > 0 && h("p.harm", {}, "What waits for it is cancelled too: ", some(answer[1], jobLink, 40)),
    ];
  /** @type {(job: Job) => Child} */
  function fate(job) {
    const { waiting, running } = tally(job);
    const stops = "told to stop, and killed once the grace period is over";
    if (!array)
      return h("p", {}, running ? `It is ${stops}.` : waiting ? "It leaves the line for good." : "It has stopped.");
    return h(
      "p",
      {},
      `${count(waiting + running, "member")} will go: ${waiting} waiting, and ${running} running that are ${stops}.`,
    );
  }
  openDialog({
    title: `Cancel ${array ? "array" : "job"} ${id}?`,
    verb: `Cancel the ${array ? "array" : "job"}`,
    isDangerous: true,
    body: () => null,
    // Members come and go all the time, so only whether any work would be lost counts as a change.
    preview: {
      ask: () =>
        /** @type {Promise<[Job, string[]]>} */ (
          Promise.all([get(["jobs", id], { quick: true }), get(["jobs", id, "dependents"])])
        ),
      draw,
      effectOf: (answer) => answer && [tally(answer[0]).running > 0, answer[1]],
    },
    act: () => call("POST", ["jobs", id, "cancel"]),
  });
}

/** @type {(job: Job, copies: number, changes?: Values) => Promise<Partial<Api<"DryRun">>>} What so many new jobs like it would do. */
function tryLike({ workspace, allocation, queue, priority, gpus, cpus, memory, workers, image }, copies, changes) {
  const like = {
    workspace,
    allocation,
    queue,
    priority,
    gpus,
    cpus,
    workers,
    image,
    memory: memory ? `${memory}B` : undefined,
  };
  const array = copies > 1 ? `1-${Math.min(copies, 1000)}` : undefined;
  /** @type {Promise<Api<"DryRun">>} */
  const run = call("POST", ["jobs", "dry-run"], {
    body: { ...like, ...changes, array, after: undefined, command: "true" },
  });
  // Someone who manages a job may have no right to submit its like, and a limit may admit no more.
  return run.catch((error) =>
    error instanceof Refusal && [403, 409].includes(error.status) ? {} : Promise.reject(error),
  );
}

/** @type {(verb: string, job: Job, copies: number, act: () => Promise<unknown>) => Node} A button that asks first only if it would evict. */
const starter = (verb, job, copies, act) =>
  button(verb, async () => {
    const ask = () => tryLike(job, copies);
    // If its like is refused, the act itself has the better words for that.
    const victims = await ask().then(
      (run) => run.victims,
      () => [],
    );
    if (!victims?.length) return act();
    openDialog({
      title: `${verb} job ${job.id}?`,
      verb,
      body: () => null,
      preview: { ask, draw: evictions, effectOf: (run) => run?.victims },
      act,
    });
  });

/** @type {(job: Job) => void} */
function change(job) {
  const isNew = job.state === "pending" && !job.attempts.length;
  const queues = known.overview.allocations.find((it) => it.name === job.allocation)?.queues.map((it) => it.name) ?? [];
  /** @type {Values} */
  const present = {
    time_limit: job.time_limit ? duration(job.time_limit).replace(/\s/g, "") : undefined,
    priority: job.priority ?? undefined,
    ...(isNew && {
      queue: job.queue ?? undefined,
      gpus: `${job.gpus}`,
      cpus: `${job.cpus}`,
      workers: `${job.workers}`,
    }),
  };
  /** @type {(values: Values) => Values} */
  const changed = (values) =>
    Object.fromEntries(Object.entries(values).filter(([key, value]) => value !== present[key]));
  /** @type {(label: string, name: string, hint?: string) => Node} */
  const text = (label, name, hint) => field(label, input(name, { value: present[name] }), hint);
  /** @type {(values: Values) => Promise<Partial<Api<"DryRun">>>} */
  const ask = async (values) => (tally(job).waiting ? tryLike(job, tally(job).waiting, values) : {});
  openDialog({
    title: `Change job ${job.id}`,
    verb: "Change it",
    body: (values) => [
      text("Time limit", "time_limit"),
      job.priority &&
        field("Priority", select({ name: "priority" }, prioritiesIn(values.queue ?? job.queue), job.priority)),
      isNew && [
        queues.length > 0 && field("Queue", select({ name: "queue" }, queues, job.queue)),
        text("GPUs", "gpus"),
        text("Workers", "workers"),
        text("CPUs", "cpus"),
        text("Memory", "memory", "Leave it empty to keep it."),
        text("After jobs", "after", "Those that must succeed first, in place of the present ones."),
      ],
    ],
    preview: { ask, draw: evictions, effectOf: (run) => run?.victims },
    async act(values) {
      const body = changed(values);
      if (Object.keys(body).length)
        await call("PATCH", ["jobs", job.id], { body: { ...body, after: words(body.after) } });
    },
  });
}

/** @type {Map<string, string>} The key of each job's resubmission until that is answered, so that another try makes no second copy. */
const keys = new Map();

/** @type {(id: string) => Promise<void>} */
async function resubmit(id) {
  const key = keys.get(id) ?? newKey();
  keys.set(id, key);
  /** @type {Job} */
  const copy = await call("POST", ["jobs", id, "resubmit"], { headers: { "Idempotency-Key": key } });
  addEventListener("hashchange", () => setTimeout(() => keys.delete(id), 1000), { once: true });
  location.assign(href(["jobs", copy.id]));
}

/** @type {(job: Job) => Child} */
export function actions(job) {
  const [isOwn, { waiting, held }] = [job.user === known.me.name, tally(job)];
  const manages =
    known.me.admin || known.overview.allocations.some((it) => it.name === job.allocation && it.manageable);
  const patch = (/** @type {object} */ body) => () => call("PATCH", ["jobs", job.id], { body });
  const mayControl = (isOwn || manages) && !job.ended_at;
  return [
    mayControl && waiting > held && button("Hold", patch({ hold: true })),
    mayControl && held > 0 && starter("Release", job, held, patch({ hold: false })),
    mayControl && job.kind === "job" && !job.pods?.length && button("Change", () => change(job)),
    isOwn &&
      job.kind === "job" &&
      !job.pods?.length &&
      starter("Resubmit", job, job.array?.size ?? 1, () => resubmit(job.id)),
    mayControl && button("Cancel", () => cancel(job), "danger"),
  ];
}
