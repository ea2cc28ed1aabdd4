// Changes of configuration. One that can touch jobs shows what it would do before it can be confirmed.

import { call } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { count, grantedIn } from "../format.js";
import { button, field, input, jobLink, select, sentence, some, toast } from "../parts.js";

/** @typedef {import("../dialog.js").Values} Values */
/** @typedef {{method: string, path: string[], body?: object}} Request */

/** @type {[keyof Api<"Effects"> | "evicted" | "cancelled", string][]} */
const EFFECTS = [
  ["evicted", "would be evicted"],
  ["cancelled", "would be cancelled"],
  ["stalled", "would stall"],
  ["later", "would start later"],
  ["started", "would start now"],
  ["sooner", "would start sooner"],
];

/** @type {(applied?: Api<"Applied">) => Child} */
function whatIf(applied) {
  if (!applied) return h("p.muted", {}, "What this would do appears here.");
  const effects = EFFECTS.flatMap(([effect, words], at) => {
    const jobs = applied[effect] ?? [];
    return jobs.length
      ? h("li", { class: at < 4 && "harm" }, `${count(jobs.length, "job")} ${words}: `, some(jobs, jobLink))
      : [];
  });
  return [
    h("h3", {}, "What would change"),
    h(
      "ul",
      {},
      applied.changes.length ? applied.changes.map((it) => h("li", {}, sentence(it))) : h("li", {}, "Nothing."),
    ),
    h("h3", {}, "What it would do to jobs"),
    h("ul", {}, effects.length ? effects : h("li", {}, "Nothing that can be foreseen.")),
  ];
}

/**
 * `request` gives nothing while the form is not filled in.
 * @type {(title: string, verb: string, fields: (values: Values) => Child, request: (values: Values) => Request | undefined) => void}
 */
function edit(title, verb, fields, request) {
  /** @type {(values: Values, isTrial: boolean) => Promise<Api<"Applied"> | undefined>} */
  async function apply(values, isTrial) {
    const it = request(values);
    return it && call(it.method, it.path, { body: it.body, query: { dry_run: isTrial, force: Boolean(values.force) } });
  }
  openDialog({
    title,
    verb,
    body: fields,
    preview: { ask: (values) => apply(values, true), draw: whatIf },
    act: (values) => apply(values, false).then(() => toast("info", "The change is made.")),
  });
}

/** @type {(body: object) => Request} */
const applying = (body) => ({ method: "POST", path: ["apply"], body });

/** @type {(text?: string) => string[] | undefined} */
const words = (text) => text?.split(/[\s,]+/).filter(Boolean);

const force = () =>
  h(
    "label.check",
    { key: "force" },
    input("force", { type: "checkbox" }),
    "Force it: evict or cancel the jobs in its way",
  );

/** @type {(allocation: Api<"AllocationOverview">, queue?: Api<"QueueOverview">) => void} */
export function editQueue(allocation, queue) {
  const [unit, label] =
    allocation.figures.gpus > 0 ? /** @type {const} */ (["gpus", "GPUs"]) : /** @type {const} */ (["cpus", "CPUs"]);
  const partners = allocation.queues
    .filter((it) => it.kind === "custom" && it.name !== queue?.name)
    .map((it) => it.name);
  const fields = () => [
    !queue && [
      field("Name", input("name", { required: true })),
      field("Workspaces", input("workspaces"), "Those that may use it, with commas."),
    ],
    field(label, input("size", { inputmode: "numeric", value: queue?.figures[unit], required: true })),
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
    ({ name = queue?.name, size, from, workspaces }) => {
      if (!queue && allocation.queues.some((it) => it.name === name))
        throw new Error(`queue \`${name}\` exists already; choose another name`);
      const entry = { name, size: { [unit]: size }, from, workspaces: words(workspaces) };
      return name && size ? applying({ allocations: [{ name: allocation.name, queues: [entry] }] }) : undefined;
    },
  );
}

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
    (values) => applying({ workspaces: [{ name: workspace.name, ...cleared, ...values }] }),
  );
}

/** @type {(allocation: Api<"AllocationOverview">, workspace?: string, granted?: string[]) => void} */
export function editAccess(allocation, workspace, granted = []) {
  const custom = allocation.queues.filter((it) => it.kind === "custom").map((it) => it.name);
  const box = (/** @type {string} */ queue) =>
    h(
      "label.check",
      { key: queue },
      input(`queue ${queue}`, { type: "checkbox", checked: granted.includes(queue) }),
      `May use queue ${queue}`,
    );
  openDialog({
    title: workspace ? `Queues of workspace ${workspace}` : `Bind a workspace to ${allocation.name}`,
    verb: workspace ? "Save" : "Bind",
    body: () => [
      !workspace && field("Workspace", input("workspace", { required: true }), "It is created if need be."),
      custom.map(box),
    ],
    async act(values) {
      const path = ["allocations", allocation.name, "workspaces", workspace ?? values.workspace ?? ""];
      if (!workspace) await call("PUT", path);
      for (const queue of custom.filter((it) => Boolean(values[`queue ${it}`]) !== granted.includes(it))) {
        await call(granted.includes(queue) ? "DELETE" : "PUT", path, { query: { queue } });
      }
    },
  });
}

/** @type {(allocation: string, workspace: string) => void} */
export const unbind = (allocation, workspace) =>
  openDialog({
    title: `Unbind ${workspace} from ${allocation}?`,
    verb: "Unbind",
    isDangerous: true,
    body: () => h("p", {}, "Its running work finishes, and its waiting work is held."),
    act: () => call("DELETE", ["allocations", allocation, "workspaces", workspace]),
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
