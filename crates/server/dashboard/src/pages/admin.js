// An allocation's queues, workspaces and nodes, for those who manage it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, grantedIn, number, place, size } from "../format.js";
import { badge, button, card, empty, heading, menu, nodeLink, some, swatch, table, tools } from "../parts.js";
import { href } from "../route.js";
import { allocationNamed, colourOf, known, learn } from "../session.js";
import {
  deleteQueue,
  dissolve,
  drain,
  drainButton,
  editAccess,
  editAllocation,
  editDefaults,
  editQueue,
  unbind,
} from "./edits.js";
import { adminTabs } from "./people.js";

const MOST_NODES = 100;

/** @type {(allocation: Api<"AllocationOverview">, workspaces: Api<"WorkspaceStatus">[]) => Node} */
function queues(allocation, workspaces) {
  const [{ name, queues }, hasGpus] = [allocation, allocation.figures.gpus > 0];
  return card(
    "Queues",
    button("New queue", () => editQueue(allocation)),
    queues.length
      ? table(queues, (it) => it.name, [
          ["Queue", (it) => [swatch(colourOf(name, it.name)), it.name], "prose"],
          hasGpus && ["GPUs", (it) => (it.kind === "shared" ? "idle ones" : number(it.figures.gpus)), "number"],
          [
            "CPUs",
            (it) => (it.kind === "shared" ? "idle ones" : number(it.figures.cpus)),
            hasGpus ? "number wide" : "number",
          ],
          ["Waiting", (it) => number(it.figures.jobs_waiting + it.figures.jobs_blocked), "number wide"],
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
          ["Workspace", (it) => it.name, "prose"],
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
  const quarantined = (/** @type {Api<"MapNode">} */ node) =>
    node.gpus.reduce((sum, run) => sum + (run.state === "quarantined" ? run.count : 0), 0);
  const out = all.filter((node) => node.state !== "ready" || quarantined(node));
  return card(
    "Nodes out of use",
    known.me.admin && button("Drain a node", () => drain()),
    out.length
      ? table(out.slice(0, MOST_NODES), (it) => it.name, [
          ["Node", (it) => nodeLink(it.name), "prose"],
          [
            "State",
            (it) => [badge(it.state), quarantined(it) > 0 && ` ${count(quarantined(it), "GPU")} quarantined`],
            "prose",
          ],
          known.me.admin && ["Actions", drainButton, "number"],
        ])
      : empty("None", `${count(all.length, "node")} ${all.length === 1 ? "takes" : "take"} work`),
    out.length > MOST_NODES && h("p.footnote", {}, `The map has ${out.length - MOST_NODES} more.`),
  );
}

/** @type {(all: Api<"AllocationStatus">[]) => Node} */
const allocations = (all) =>
  card(
    "Allocations",
    known.me.admin && button("New allocation", () => editAllocation()),
    table(all, (it) => it.name, [
      ["Allocation", (it) => h("a", { href: href(["admin"], { allocation: it.name }) }, it.name), "prose"],
      ["Size", (it) => size(it.size), "number"],
      ["Project", (it) => it.project, "wide"],
      ["Owner", (it) => it.owner, "wide"],
      ["Price", (it) => it.price, "wide prose"],
      [
        "Actions",
        (it) =>
          tools(
            button("Change", () => editAllocation(it)),
            it.owner === known.me.name && button("Dissolve", () => dissolve(it.name)),
          ),
        "number",
      ],
    ]),
  );

/** @type {(route: Route) => Page<{allocation?: Api<"AllocationOverview">, replies: [Api<"WorkspaceStatus">[], Api<"ClusterMap">, Api<"AllocationStatus">[]]}>} */
export function adminPage({ query }) {
  const managed = () => known.overview.allocations.filter((it) => it.manageable).map((it) => it.name);
  return {
    title: "Administration",
    every: 5000,
    async load() {
      await learn();
      const allocation = allocationNamed(query.allocation ?? managed()[0]);
      if (!known.me.admin && !allocation?.manageable)
        throw new Error("this page is for the administrators of an allocation's project");
      // A server administrator also looks after the nodes that no allocation has.
      const scope = { allocation: known.me.admin ? null : allocation?.name };
      return {
        allocation,
        replies: await Promise.all([get(["workspaces"]), get(["map"], scope), get(["allocations"])]),
      };
    },
    draw({ allocation, replies: [workspaces, map, all] }) {
      const bound = workspaces.filter((it) => allocation && it.allocations.includes(allocation.name));
      return [
        heading(
          allocation ? [h("span.muted", {}, "Administration of "), allocation.name] : "Administration",
          menu("Allocation", "allocation", managed(), allocation?.name),
          adminTabs(),
        ),
        allocation && [queues(allocation, bound), bindings(allocation, bound)],
        nodes(map),
        allocations(all.filter((it) => managed().includes(it.name))),
      ];
    },
  };
}
