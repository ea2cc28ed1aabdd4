// A form for a job, with its dry run beside it.

import { call, get, newKey } from "../api.js";
import { Preview, outdated } from "../dialog.js";
import { h, valuesOf } from "../dom.js";
import { faultIn, withFault } from "../faults.js";
import { duration, grantedIn, place } from "../format.js";
import { startRange, startsIn } from "../job-table.js";
import {
  button,
  callout,
  card,
  facts,
  field,
  heading,
  input,
  jobLink,
  nodeLink,
  select,
  sentence,
  some,
  trouble,
  words,
} from "../parts.js";
import { href, redraw } from "../route.js";
import { known } from "../session.js";

/** @typedef {import("../dialog.js").Values} Values */

/**
 * The workspaces that the user may work in.
 * @type {() => Promise<Api<"WorkspaceStatus">[]>}
 */
export async function ownWorkspaces() {
  /** @type {Api<"WorkspaceStatus">[]} */
  const all = await get(["workspaces"]);
  return all.filter((it) => known.me.admin || known.me.workspaces.includes(it.name));
}

/**
 * Fields for a workspace and for one of its queues, whose value is `allocation/queue`.
 * @type {(workspaces: Api<"WorkspaceStatus">[], values: Values, withShared: boolean) => Child}
 */
export function destinationFields(workspaces, values, withShared) {
  const workspace = workspaces.find((it) => it.name === values.workspace) ?? workspaces[0];
  const bound = known.overview.allocations.filter((it) => workspace?.allocations.includes(it.name));
  /** @type {import("../parts.js").Choice[]} */
  const places = bound.flatMap(({ name: allocation, queues }) => {
    const open = queues.filter((it) =>
      it.kind === "custom" ? grantedIn(workspace, allocation).includes(it.name) : withShared || it.kind !== "shared",
    );
    return (queues.length ? open.map((it) => it.name) : [""]).map(
      (queue) => /** @type {[string, string]} */ ([`${allocation}/${queue}`, place({ allocation, queue })]),
    );
  });
  return [
    field(
      "Workspace",
      select(
        { name: "workspace" },
        workspaces.map((it) => it.name),
        values.workspace,
      ),
    ),
    field("Queue", select({ name: "place" }, [["", "Default"], ...places], values.place)),
  ];
}

/** @type {(values: Values) => Values} */
export function withDestination({ place = "", ...rest }) {
  const [allocation, queue] = place.split("/");
  return { ...rest, allocation: allocation || undefined, queue: queue || undefined };
}

/** @type {(queue?: string | null) => string[]} */
export const prioritiesIn = (queue) =>
  queue === "shared" ? ["shared-medium", "shared-low"] : ["high", "medium", "low"];

/** @type {(run?: Partial<Api<"DryRun">>) => Child} Whom a dry run says that a start would evict. */
export function evictions(run) {
  if (!run?.victims) return null;
  const when = run.starts_now ? "at once" : run.estimated_start ? startsIn(run) : "at an unknown time";
  const harm = run.victims.length ? h("span.harm", {}, "evict ", some(run.victims, jobLink)) : "evict nobody";
  return [
    h("p", {}, "It would start ", when, ", and ", harm, "."),
    run.warnings?.map((it) => callout("warning", sentence(it))),
  ];
}

/** @type {(text?: string) => Record<string, string>} */
function variablesIn(text = "") {
  const pairs = text.split("\n").map((line, at) => {
    const [, name, value] = /^\s*(?:export\s+)?([^\s=]+)\s*=(.*)$/.exec(line) ?? [];
    if (!name && line.trim()) throw faultIn("env", `line ${at + 1} is not NAME=value`);
    return [name, value?.trim().replace(/^(["'])(.*)\1$/, "$2")];
  });
  return Object.fromEntries(pairs.filter(([name]) => name));
}

/** @type {(values: Values) => object} */
const jobOf = ({ borrow, shell = "bash", command = "true", env, after, notify, ...rest }) => ({
  ...withDestination(rest),
  command: [shell, "-c", command],
  borrow: borrow && borrow === "yes",
  env: variablesIn(env),
  after: words(after),
  notify: notify?.split(/\s+/),
});

/** @type {(workspaces: Api<"WorkspaceStatus">[], values: Values) => Child} */
function fields(workspaces, values) {
  const workspace = workspaces.find((it) => it.name === values.workspace) ?? workspaces[0];
  const priorities = prioritiesIn(values.place ? withDestination(values).queue : workspace?.default_queue);
  const hasQueues = known.overview.allocations.some((it) => it.queues.length);
  /** @type {(label: string, name: string, placeholder?: string, hint?: string, inputmode?: string) => Node} */
  const text = (label, name, placeholder, hint, inputmode) =>
    field(label, input(name, { value: values[name], placeholder, inputmode }), hint);
  /** @type {(name: string, attributes: import("../dom.js").Attributes) => Node} */
  const area = (name, attributes) =>
    h("textarea", { name, spellcheck: "false", autocapitalize: "off", ...attributes }, values[name]);
  /** @type {(label: string, name: string, choices: import("../parts.js").Choice[]) => Node} */
  const choice = (label, name, choices) => field(label, select({ name }, choices, values[name]));
  return [
    field("Command", area("command", { rows: 3, required: true, placeholder: "python train.py" })),
    text("Name", "name"),
    text("Time limit", "time_limit", "such as 2h"),
    destinationFields(workspaces, values, true),
    text("GPUs", "gpus", "0", "For each worker, as are CPUs and memory.", "decimal"),
    text("Workers", "workers", "1", "They start together or not at all.", "numeric"),
    text("CPUs", "cpus", "", "", "decimal"),
    text("Memory", "memory", "such as 16Gi"),
    hasQueues && [
      choice("Priority", "priority", [["", "Default"], ...priorities]),
      choice("Borrow idle GPUs", "borrow", [["", "Default"], "yes", "no"]),
    ],
    text("Image", "image"),
    text("Folder", "workdir", "such as ~/project"),
    text("Array", "array", "such as 0-99%8", "One job for each index, which is in ALLOT_ARRAY_INDEX."),
    text("After jobs", "after", "", "Those that must succeed first."),
    text("Notify", "notify", "a mail address or a webhook", "Of its end, unless you add start, fail or evict."),
    choice("Shell", "shell", [["", "bash"], "sh"]),
    field("Variables", area("env", { rows: 2, placeholder: "NAME=value, one on each line" })),
  ];
}

/** @type {(run: Api<"DryRun">, take: (alternative: Api<"Alternative">) => void) => Child} */
function dryRun(run, take) {
  const [range, nodes] = [startRange(run), [...new Set(run.workers.map((it) => it.node))]];
  const when = run.starts_now
    ? "Starts at once"
    : run.estimated_start
      ? ["Starts ", startsIn(run)]
      : "Its start is unknown";
  const sooner = (run.alternatives ?? []).map((it) =>
    h(
      "div.alternative",
      { key: it.change },
      h(
        "span",
        {},
        h("code", {}, it.change),
        " ",
        startsIn(it),
        it.victims.length > 0 && [", evicting ", some(it.victims, jobLink)],
      ),
      button("Use", () => take(it)),
    ),
  );
  return [
    h("p.when", {}, when),
    facts({
      Range: !run.starts_now && range,
      Queue: [place(run), run.priority && `, priority ${run.priority}`, run.borrowed && ", on borrowed room"],
      Nodes: nodes.length > 0 && some(nodes, nodeLink),
      Evicts: run.victims.length > 0 && some(run.victims, jobLink),
      "Should run for": run.predicted_run_time?.basis === "history" && duration(run.predicted_run_time.median),
      Why: run.reason && sentence(run.reason.message),
      Basis: !run.starts_now && run.estimated_start_basis && sentence(run.estimated_start_basis),
    }),
    run.warnings?.map((warning) => callout("warning", sentence(warning))),
    sooner.length > 0 && [h("h3", {}, "It would start sooner with"), sooner],
  ];
}

/** @type {(values: Values) => Promise<Api<"DryRun">>} */
const tryOut = async (values) => call("POST", ["jobs", "dry-run"], { body: jobOf(values) });

/** @type {() => Page<Api<"WorkspaceStatus">[]>} */
export function submitPage() {
  /** @type {Preview<Api<"DryRun">>} */
  const preview = new Preview(tryOut, () => {
    if (preview.isCurrent) seen ??= preview.answer?.victims;
    redraw();
  });
  /** @type {string[] | undefined} The victims of the first dry run since the user last acted. Later ones may pass unnoticed. */
  let seen;
  const form = () => document.querySelector("form.job");
  // What is typed outlasts going back and signing in again, for the same user in the same tab.
  const draft = () => `allot-draft ${location.pathname} ${known.me.name}`;
  /** @type {Values} */
  let values = {};
  /** @type {unknown} */
  let refusal;
  // A second click, or a try after a lost answer, gives the same job.
  let key = newKey();

  function oninput() {
    values = valuesOf(form());
    // Another workspace has other queues, so the form may change under its values.
    redraw();
    [values, refusal, key] = [valuesOf(form()), undefined, newKey()];
    sessionStorage.setItem(draft(), JSON.stringify(values));
    seen = undefined;
    preview.follow(values);
    redraw();
  }

  /** @param {Api<"Alternative">} it */
  function take(it) {
    /** @type {Values} */
    const changes = it.change.startsWith("--time-limit")
      ? { time_limit: it.change.split(" ")[1] }
      : it.change === "--borrow"
        ? { borrow: "yes" }
        : { place: `${it.allocation}/${it.queue ?? ""}` };
    for (const [name, value] of Object.entries(changes))
      Object.assign(form()?.querySelector(`[name=${name}]`) ?? {}, { value });
    oninput();
  }

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    const given = valuesOf(form());
    try {
      // A busy server may turn a dry run down, and that must not keep a job out.
      const victims = await tryOut(given).then(
        (run) => run.victims,
        () => [],
      );
      if (victims.some((id) => !seen?.includes(id))) throw outdated();
      /** @type {Job} */
      const job = await call("POST", ["jobs"], { body: jobOf(given), headers: { "Idempotency-Key": key } });
      sessionStorage.removeItem(draft());
      location.assign(href(["jobs", job.id]));
    } catch (error) {
      [refusal, seen] = [error, undefined];
      preview.follow(given, 0);
      redraw();
    }
  }

  return {
    title: "Submit a job",
    every: 15_000,
    async load() {
      const workspaces = await ownWorkspaces();
      values = JSON.parse(sessionStorage.getItem(draft()) ?? "{}");
      refusal = undefined;
      preview.follow({ workspace: workspaces[0]?.name, ...values }, 0);
      return workspaces;
    },
    draw(workspaces) {
      const [controls, fault] = withFault(preview.error ?? refusal, () => fields(workspaces, values));
      const waiting = h("p.muted", {}, preview.error ? "Mend the field that is marked." : "Working it out…");
      const outcome = [
        fault ? callout("error", trouble(fault)) : null,
        preview.answer ? dryRun(preview.answer, take) : !fault && waiting,
      ];
      return [
        heading("Submit a job"),
        h(
          "form.job.columns",
          { key: "form", oninput, onsubmit },
          h("div.card", {}, h("div.fields", {}, controls)),
          card(
            "Dry run",
            null,
            h("div.outcome", { "aria-live": "polite", "aria-busy": String(!preview.isCurrent) }, outcome),
            h("button.primary", { key: "submit" }, "Submit"),
          ),
        ),
      ];
    },
  };
}
