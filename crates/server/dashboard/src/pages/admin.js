// An allocation's queues, workspaces and nodes, for those who manage it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, grantedIn, number, place } from "../format.js";
import { badge, button, card, empty, heading, menu, nodeLink, some, swatch, table } from "../parts.js";
import { allocationNamed, colourOf, known } from "../session.js";
import { deleteQueue, drain, drainButton, editAccess, editDefaults, editQueue, unbind } from "./edits.js";

const MOST_NODES = 100;

/** @type {(allocation: Api<"AllocationOverview">, workspaces: Api<"WorkspaceStatus">[]) => Node} */
function queues(allocation, workspaces) {
  const [{ name, queues }, hasGpus] = [allocation, allocation.figures.gpus > 0];
  return card(
    "Queues",
    button("New queue", () => editQueue(allocation)),
    queues.length
      ? table(queues, (it) => it.name, [
          ["Queue", (it) => [swatch(colourOf(name, it.name)), it.name]],
          hasGpus && ["GPUs", (it) => (it.kind === "shared" ? "idle ones" : number(it.figures.gpus)), "number"],
          [
            "CPUs",
            (it) => (it.kind === "shared" ? "idle ones" : number(it.figures.cpus)),
            hasGpus ? "number wide" : "number",
          ],
          ["Waiting", (it) => number(it.figures.jobs_waiting), "number wide"],
          [
            "Open to",
            (it) =>
              it.kind === "custom"
                ? some(
                    workspaces.filter((one) => grantedIn(one, name).includes(it.name)).map((one) => one.name),
                    String,
                  )
                : "all its workspaces",
            "wide prose",
          ],
          [
            "Actions",
            (it) =>
              it.kind === "custom" &&
              h(
                "div.tools",
                {},
                button("Resize", () => editQueue(allocation, it)),
                button("Delete", () => deleteQueue(name, it.name)),
              ),
            "number",
          ],
        ])
      : empty("Queues are off", "a queue keeps some GPUs for a team, and lends them while they are idle"),
  );
}

/** @type {(allocation: Api<"AllocationOverview">, workspaces: Api<"WorkspaceStatus">[]) => Node} */
function bindings(allocation, workspaces) {
  /** @type {(allocation?: string | null, queue?: string | null) => Child} */
  const usual = (allocation, queue) =>
    allocation ? place({ allocation, queue }) : (queue ?? h("span.muted", {}, "not set"));
  return card(
    "Workspaces",
    button("Bind a workspace", () => editAccess(allocation)),
    workspaces.length
      ? table(workspaces, (it) => it.name, [
          ["Workspace", (it) => it.name],
          ["Its jobs go to", (it) => usual(it.default_allocation, it.default_queue), "wide"],
          ["Its notebooks go to", (it) => usual(it.notebook_allocation, it.notebook_queue), "wide"],
          [
            "Actions",
            (it) =>
              h(
                "div.tools",
                {},
                allocation.queues.some((queue) => queue.kind === "custom") &&
                  button("Queues", () => editAccess(allocation, it.name, grantedIn(it, allocation.name))),
                button("Defaults", () => editDefaults(it, known.overview.allocations)),
                button("Unbind", () => unbind(allocation.name, it.name)),
              ),
            "number",
          ],
        ])
      : empty("No workspace is bound", "nobody can run jobs here until one is"),
  );
}

/** @type {(map: Api<"ClusterMap">) => Node} */
function nodes(map) {
  const all = map.groups.flatMap((group) => group.nodes);
  const out = all.filter((node) => node.state !== "ready");
  return card(
    "Nodes out of use",
    known.me.admin && button("Drain a node", () => drain()),
    out.length
      ? table(out.slice(0, MOST_NODES), (it) => it.name, [
          ["Node", (it) => nodeLink(it.name)],
          ["State", (it) => badge(it.state)],
          known.me.admin && ["Actions", drainButton, "number"],
        ])
      : empty("None", `${count(all.length, "node")} ${all.length === 1 ? "takes" : "take"} work`),
    out.length > MOST_NODES && h("p.footnote", {}, `The map has ${out.length - MOST_NODES} more.`),
  );
}

/** @type {(route: Route) => Page<{allocation: Api<"AllocationOverview">, replies: [Api<"WorkspaceStatus">[], Api<"ClusterMap">]}>} */
export function adminPage({ query }) {
  const managed = () => known.overview.allocations.filter((it) => it.manageable).map((it) => it.name);
  return {
    title: "Administration",
    every: 5000,
    async load() {
      const allocation = allocationNamed(query.allocation ?? managed()[0]);
      if (!allocation?.manageable) throw new Error("this page is for the administrators of an allocation's project");
      return {
        allocation,
        replies: await Promise.all([get(["workspaces"]), get(["map"], { allocation: allocation.name })]),
      };
    },
    draw({ allocation, replies: [workspaces, map] }) {
      const bound = workspaces.filter((it) => it.allocations.includes(allocation.name));
      return [
        heading(
          [h("span.muted", {}, "Administration of "), allocation.name],
          menu("Allocation", "allocation", managed(), allocation.name),
        ),
        queues(allocation, bound),
        bindings(allocation, bound),
        nodes(map),
      ];
    },
  };
}
