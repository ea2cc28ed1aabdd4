// Changes of configuration. One that can touch jobs shows what it would do before it can be confirmed.

import { call, get } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { faultIn } from "../faults.js";
import { count, grantedIn } from "../format.js";
import { button, check, field, input, jobLink, select, sentence, some, toast, words } from "../parts.js";

/** @typedef {import("../dialog.js").Values} Values */
/** @typedef {{method: string, path: string[], body?: object, check?: () => Promise<void>}} Request `check` may refuse it, after its dry run. */

/** @type {[Exclude<keyof Api<"Effects">, "warnings"> | "evicted" | "cancelled", string, string?][]} How each is said before, and if it harms after. */
const EFFECTS = [
  ["evicted", "would be evicted", "evicted"],
  ["cancelled", "would be cancelled", "cancelled"],
  ["stalled", "would stall", "stalled"],
  ["stranded", "could never start again, once stopped", "left with no room to restart"],
  ["overstaying", "would keep room that is no longer its queue's, until it ends", "left outside its queue"],
  ["later", "would start later"],
  ["started", "would start now"],
  ["sooner", "would start sooner"],
];

/** @type {(applied: Api<"Applied">, isDone: boolean) => Node[]} */
const effectsOf = (applied, isDone) =>
  EFFECTS.flatMap(([effect, before, after]) => {
    const [jobs, words] = [applied[effect] ?? [], isDone ? after : before];
    return jobs.length && words
      ? h("li", { class: after && "harm" }, `${count(jobs.length, "job")} ${words}: `, some(jobs, jobLink, 40))
      : [];
  });

/** @type {(answer?: {applied: Api<"Applied">}) => Child} */
function whatIf(answer) {
  if (!answer) return h("p.muted", {}, "What this would do appears here.");
  const { changes, warnings = [] } = answer.applied;
  const effects = [...effectsOf(answer.applied, false), ...warnings.map((it) => h("li.harm", {}, sentence(it)))];
  return [
    h("h3", {}, "What would change"),
    h("ul", {}, changes.length ? changes.map((it) => h("li", {}, sentence(it))) : h("li", {}, "Nothing.")),
    h("h3", {}, "What it would do to jobs"),
    h("ul", {}, effects.length ? effects : h("li", {}, "Nothing that can be foreseen.")),
  ];
}

/**
 * `request` gives nothing while the form is not filled in. What is confirmed is the very request that was previewed, and
 * the server refuses it if its effect has changed.
 * @type {(title: string, verb: string, fields: (values: Values) => Child, request: (values: Values) => Request | Promise<Request | undefined> | undefined) => void}
 */
export function edit(title, verb, fields, request) {
  /** @type {(request: Request, values: Values, query: Query) => Promise<Api<"Applied">>} */
  const send = ({ method, path, body }, { force }, query) =>
    call(method, path, { body, query: { ...query, force: Boolean(force) } });
  /** @param {Values} values */
  async function ask(values) {
    const asked = await request(values);
    if (!asked) return undefined;
    // What the check finds explains a refusal better than the refusal does.
    return { asked, applied: await send(asked, values, { dry_run: true }).finally(asked.check) };
  }
  openDialog({
    title,
    verb,
    body: fields,
    preview: { ask, draw: whatIf },
    async act(values, answer) {
      if (!answer) return;
      const harm = effectsOf(await send(answer.asked, values, { expect: answer.applied.fingerprint }), true);
      toast(harm.length ? "warning" : "info", "The change is made.", harm.length > 0 && h("ul", {}, harm));
    },
  });
}

/** @type {(body: object) => Request} */
export const applying = (body) => ({ method: "POST", path: ["apply"], body });

const force = () => check("Force it: evict or cancel the jobs in its way", "force");

/** @type {(allocation: string) => Promise<Api<"QueueStatus">[]>} */
async function queuesOf(allocation) {
  /** @type {Api<"QueueStatus">[]} */
  const all = await get(["queues"]);
  return all.filter((it) => it.allocation === allocation);
}

/**
 * A file creates what is missing and changes what is there, and a dialog means only one of those.
 * @type {(noun: string, name: string, isNew: boolean, all: {name: string}[]) => void}
 */
export function checkExistence(noun, name, isNew, all) {
  if (all.some((it) => it.name === name) !== isNew) return;
  throw isNew
    ? faultIn("name", `${noun} \`${name}\` exists already; choose another name`)
    : new Error(`${noun} \`${name}\` has been deleted`);
}

/** @type {(allocation: Api<"AllocationOverview">, queue?: Api<"QueueOverview">) => void} */
export function editQueue(allocation, queue) {
  const hasGpus = allocation.figures.gpus > 0;
  const usual = hasGpus && (!queue || queue.figures.gpus > 0 || !queue.figures.cpus) ? "gpus" : "cpus";
  const partners = allocation.queues
    .filter((it) => it.kind === "custom" && it.name !== queue?.name)
    .map((it) => it.name);
  const fields = () => [
    !queue && [
      field("Name", input("name", { required: true })),
      field("Workspaces", input("workspaces"), "Those that may use it, with commas."),
    ],
    field("Size", input("size", { inputmode: "decimal", value: queue?.figures[usual], required: true })),
    field(
      "In",
      select(
        { name: "unit" },
        hasGpus
          ? [
              ["gpus", "GPUs"],
              ["cpus", "CPUs"],
            ]
          : [["cpus", "CPUs"]],
        usual,
      ),
    ),
    field(
      "Trade with",
      select({ name: "from" }, [["", "default"], ...partners]),
      "The queue that gives or takes the room.",
    ),
    force(),
  ];
  edit(
    queue ? `Resize queue ${queue.name}` : `New queue in ${allocation.name}`,
    queue ? "Resize" : "Create",
    fields,
    ({ name = queue?.name, size, unit = usual, from, workspaces }) => {
      if (!name || !size) return undefined;
      const entry = { name, size: { [unit]: size }, from, workspaces: words(workspaces) };
      async function check() {
        checkExistence("allocation", allocation.name, false, await get(["allocations"]));
        checkExistence("queue", entry.name, !queue, await queuesOf(allocation.name));
      }
      return { ...applying({ allocations: [{ name: allocation.name, queues: [entry] }] }), check };
    },
  );
}

/** @type {(old?: Api<"AllocationStatus">) => void} What is left empty stays as it is. */
export function editAllocation(old) {
  const [, gpuHour, money, cpuHour] = /^(\S+) (\S+) a GPU-hour and (\S+)/.exec(old?.price ?? "") ?? [];
  edit(
    old ? `Change allocation ${old.name}` : "New allocation",
    old ? "Save" : "Create",
    () => [
      !old && field("Name", input("name", { required: true })),
      field(
        "GPUs",
        input("size", { inputmode: "numeric", placeholder: old?.size.gpus }),
        "From what no allocation has.",
      ),
      field("Or these nodes", input("nodes"), "With commas."),
      field("Project", input("project", { placeholder: old?.project }), "It pays."),
      field("Owner", input("owner", { placeholder: old?.owner })),
      field("Price of a GPU hour", input("gpu_hour", { inputmode: "decimal", value: gpuHour })),
      field("Price of a CPU hour", input("cpu_hour", { inputmode: "decimal", value: cpuHour })),
      field("Currency", input("currency", { placeholder: "such as EUR", value: money })),
      old && force(),
    ],
    ({ name = old?.name, size, nodes, project, owner, gpu_hour, cpu_hour, currency }) => {
      if (!name) return undefined;
      if ((gpu_hour || cpu_hour) && !currency) throw faultIn("currency", "a price needs its currency");
      const price = currency && { currency, gpu_hour, cpu_hour };
      const entry = {
        name,
        size: size && { gpus: size },
        nodes: words(nodes),
        project,
        owner,
        price,
        queues: old ? undefined : [],
      };
      const check = async () => checkExistence("allocation", name, !old, await get(["allocations"]));
      return { ...applying({ allocations: [entry] }), check };
    },
  );
}

/** @type {(allocation: string) => void} */
export const dissolve = (allocation) =>
  edit(`Dissolve allocation ${allocation}`, "Dissolve", force, () => ({
    method: "DELETE",
    path: ["allocations", allocation],
  }));

/** @type {(allocation: string, queue: string) => void} */
export const deleteQueue = (allocation, queue) =>
  edit(`Delete queue ${queue}`, "Delete", force, () => ({
    method: "DELETE",
    path: ["allocations", allocation, "queues", queue],
  }));

/** @type {(workspace: Api<"WorkspaceStatus">, allocations: Api<"AllocationOverview">[]) => void} */
export function editDefaults(workspace, allocations) {
  const bound = allocations.filter((it) => workspace.allocations.includes(it.name));
  /** @type {(label: string, kind: "default" | "notebook", values: Values) => Child} */
  function pair(label, kind, values) {
    const [allocation, queue] = /** @type {const} */ ([`${kind}_allocation`, `${kind}_queue`]);
    const open = bound
      .filter((it) => it.name === (values[allocation] ?? it.name))
      .flatMap(({ name, queues }) =>
        queues.filter((it) => it.kind !== "custom" || grantedIn(workspace, name).includes(it.name)),
      )
      .map((it) => it.name);
    return [
      field(
        `Allocation for ${label}`,
        select({ name: allocation }, [["", "None"], ...bound.map((it) => it.name)], workspace[allocation]),
      ),
      field(`Queue for ${label}`, select({ name: queue }, [["", "None"], ...new Set(open)], workspace[queue])),
    ];
  }
  const cleared = { default_allocation: "", default_queue: "", notebook_allocation: "", notebook_queue: "" };
  edit(
    `Defaults of workspace ${workspace.name}`,
    "Save",
    (values) => [pair("jobs", "default", values), pair("notebooks", "notebook", values)],
    (values) => ({
      ...applying({ workspaces: [{ name: workspace.name, ...cleared, ...values }] }),
      check: async () => checkExistence("workspace", workspace.name, false, await get(["workspaces"])),
    }),
  );
}

/** @type {(allocation: Api<"AllocationOverview">, workspace?: string, granted?: string[]) => void} */
export function editAccess(allocation, workspace, granted = []) {
  const custom = allocation.queues.filter((it) => it.kind === "custom").map((it) => it.name);
  edit(
    workspace ? `Queues of workspace ${workspace}` : `Bind a workspace to ${allocation.name}`,
    workspace ? "Save" : "Bind",
    () => [
      !workspace && field("Workspace", input("workspace", { required: true }), "It is created if need be."),
      custom.map((queue) => check(`May use queue ${queue}`, `queue ${queue}`, granted.includes(queue))),
    ],
    async (values) => {
      const name = workspace ?? values.workspace;
      if (!name) return undefined;
      /** @type {[Api<"AllocationStatus">[], Api<"QueueStatus">[]]} */
      const [allocations, queues] = await Promise.all([get(["allocations"]), queuesOf(allocation.name)]);
      checkExistence("allocation", allocation.name, false, allocations);
      /** @type {(names: string[] | undefined, isIn: boolean) => string[]} */
      const having = (names = [], isIn) => [...names.filter((it) => it !== name), ...(isIn ? [name] : [])];
      const isWanted = (/** @type {string} */ queue) => Boolean(values[`queue ${queue}`]);
      const changed = queues.filter(
        (it) => custom.includes(it.name) && isWanted(it.name) !== granted.includes(it.name),
      );
      const entry = {
        name: allocation.name,
        workspaces: having(allocations.find((it) => it.name === allocation.name)?.workspaces, true),
        queues: changed.length
          ? changed.map((it) => ({ name: it.name, workspaces: having(it.workspaces, isWanted(it.name)) }))
          : undefined,
      };
      return applying({ allocations: [entry] });
    },
  );
}

/** @type {(allocation: string, workspace: string) => void} */
export const unbind = (allocation, workspace) =>
  edit(
    `Unbind ${workspace} from ${allocation}?`,
    "Unbind",
    () => h("p", {}, "Its running work finishes, and its waiting work is held."),
    () => ({ method: "DELETE", path: ["allocations", allocation, "workspaces", workspace] }),
  );

/** @type {(node: Api<"MapNode">) => void} */
export const quarantine = ({ name, devices = [] }) =>
  openDialog({
    title: `Quarantine on ${name}`,
    verb: "Quarantine",
    body: () => [
      field(
        "What",
        select({ name: "gpu" }, [
          ["", "The whole node"],
          ...devices.map((it) => /** @type {[string, string]} */ ([`${it.number}`, `GPU ${it.number}`])),
        ]),
      ),
      field("Reason", input("reason")),
      h("p", {}, "It takes no new work until it is released. What runs there goes on."),
    ],
    act: ({ gpu, reason }) =>
      call("POST", ["nodes", name, "quarantine"], { body: { gpu: gpu && Number(gpu), reason } }),
  });

/** @type {(name?: string) => void} */
export const drain = (name) =>
  openDialog({
    title: name ? `Drain node ${name}?` : "Drain a node",
    verb: "Drain",
    body: () => [
      !name && field("Node", input("node", { required: true })),
      h("p", {}, "It takes no new work. What runs there goes on until it ends."),
    ],
    act: ({ node }) => call("PATCH", ["nodes", name ?? node ?? ""], { body: { drained: true } }),
  });

/** @type {(node: {name: string, state: string}) => Node} */
export const drainButton = ({ name, state }) =>
  state.startsWith("drain")
    ? button("Undrain", () => call("PATCH", ["nodes", name], { body: { drained: false } }))
    : button("Drain", () => drain(name));
