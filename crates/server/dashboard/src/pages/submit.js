// A form for a job, with its dry run beside it.

import { call, get } from "../api.js";
import { Preview } from "../dialog.js";
import { h, valuesOf } from "../dom.js";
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
      ),
    ),
    field("Queue", select({ name: "place" }, [["", "Default"], ...places])),
  ];
}

/** @type {(values: Values) => Values} */
export function withDestination({ place = "", ...rest }) {
  const [allocation, queue] = place.split("/");
  return { ...rest, allocation: allocation || undefined, queue: queue || undefined };
}

/** @type {(values: Values) => object} */
const jobOf = ({ borrow, ...rest }) => ({ ...withDestination(rest), borrow: borrow && borrow === "yes" });

/** @type {(workspaces: Api<"WorkspaceStatus">[], values: Values) => Child} */
function fields(workspaces, values) {
  const priorities = values.place?.endsWith("/shared") ? ["shared-medium", "shared-low"] : ["high", "medium", "low"];
  const hasQueues = known.overview.allocations.some((it) => it.queues.length);
  return [
    field(
      "Command",
      h("textarea", {
        name: "command",
        rows: 3,
        required: true,
        spellcheck: "false",
        autocapitalize: "off",
        placeholder: "python train.py",
      }),
      "It runs in a shell.",
    ),
    field("Name", input("name")),
    field("Time limit", input("time_limit", { placeholder: "such as 2h" })),
    destinationFields(workspaces, values, true),
    field(
      "GPUs",
      input("gpus", { inputmode: "decimal", placeholder: "0" }),
      "For each worker, as are CPUs and memory.",
    ),
    field(
      "Workers",
      input("workers", { inputmode: "numeric", placeholder: "1" }),
      "They start together or not at all.",
    ),
    field("CPUs", input("cpus", { inputmode: "decimal" })),
    field("Memory", input("memory", { placeholder: "such as 16Gi" })),
    hasQueues && [
      field("Priority", select({ name: "priority" }, [["", "Default"], ...priorities])),
      field("Borrow idle GPUs", select({ name: "borrow" }, [["", "Default"], "yes", "no"])),
    ],
    field("Image", input("image")),
    field("Folder", input("workdir")),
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

/** @type {() => Page<Api<"WorkspaceStatus">[]>} */
export function submitPage() {
  /** @type {Preview<Api<"DryRun">>} */
  const preview = new Preview(
    (values) => call("POST", ["jobs", "dry-run"], { body: jobOf({ command: "true", ...values }) }),
    redraw,
  );
  const form = () => document.querySelector("form.job");
  const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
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
    try {
      /** @type {Job} */
      const job = await call("POST", ["jobs"], { body: jobOf(valuesOf(form())), headers: { "Idempotency-Key": key } });
      location.assign(href(["jobs", job.id]));
    } catch (error) {
      refusal = error;
      redraw();
    }
  }

  return {
    title: "Submit a job",
    every: 15_000,
    async load() {
      const workspaces = await ownWorkspaces();
      if (!preview.error) preview.follow({ workspace: workspaces[0]?.name, ...values }, 0);
      return workspaces;
    },
    draw(workspaces) {
      const fault = refusal ?? preview.error;
      const outcome = fault
        ? callout("error", trouble(fault))
        : preview.answer
          ? dryRun(preview.answer, take)
          : h("p.muted", {}, "Working it out…");
      return [
        heading("Submit a job"),
        h(
          "form.job.columns",
          { key: "form", oninput, onsubmit },
          h("div.card", {}, h("div.fields", {}, fields(workspaces, values))),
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
