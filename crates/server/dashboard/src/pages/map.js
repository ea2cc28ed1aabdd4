// Every node and GPU, by rack or zone.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bitRate, count, latency, number } from "../format.js";
import { describe, grid, mosaic, stateKeys } from "../gpus.js";
import { badge, card, empty, heading, input, menu, swatch, table, tabs } from "../parts.js";
import { adjust, href, hrefWith } from "../route.js";
import { colourOf, known } from "../session.js";

/** With more nodes than this, groups are drawn small, and open one at a time. */
const MOST_TILES = 400;
const LARGEST_GROUP = 200;
/** Proxies limit the length of an address. */
const NAMES_AT_ONCE = 100;

/** @typedef {{name: string, nodes: Api<"MapNode">[]}} Group */

/** @type {(map: Api<"ClusterMap">, search: string) => Group[]} */
function groupsOf(map, search) {
  return map.groups.flatMap((group) => {
    const nodes = group.nodes.filter((node) => node.name.toLowerCase().includes(search.toLowerCase()));
    const name = group.name?.replace("=", " ") ?? (map.by ? `No ${map.by}` : "Nodes");
    const parts = Math.ceil(nodes.length / LARGEST_GROUP);
    return Array.from({ length: parts }, (_, part) => ({
      name: parts > 1 ? `${name}, part ${part + 1}` : name,
      nodes: nodes.slice(part * LARGEST_GROUP, (part + 1) * LARGEST_GROUP),
    }));
  });
}

/** @type {(nodes: Api<"MapNode">[]) => string} */
function summary(nodes) {
  let [all, held] = [0, 0];
  for (const run of nodes.flatMap((node) => node.gpus).filter((run) => run.state !== "hidden")) {
    all += run.count;
    if (run.state === "own" || run.state === "borrowed") held += run.count * (run.share ?? 1);
  }
  return all ? `${number(held)} of ${count(all, "GPU")} held` : count(nodes.length, "node");
}

/** @type {(group: Group, map: Api<"ClusterMap">) => Node} */
function tiles({ name, nodes }, { queues }) {
  const tile = (/** @type {Api<"MapNode">} */ node) =>
    h(
      "a.tile",
      { key: node.name, href: href(["nodes", node.name]), title: describe(node, queues) },
      h("span", {}, h("b", {}, node.name), node.state !== "ready" && badge(node.state)),
      grid(node, queues),
    );
  return card(name, h("span.muted", {}, summary(nodes)), h("div.tiles", {}, nodes.map(tile)));
}

/** @type {(group: Group, map: Api<"ClusterMap">) => Node} */
const block = ({ name, nodes }, { queues }) =>
  h(
    "a.block",
    { key: name, href: hrefWith({ group: name }) },
    h("span", {}, h("b", {}, name), h("span.muted", {}, summary(nodes))),
    mosaic(nodes, queues),
  );

/** @type {(map: Api<"ClusterMap">) => Child} */
function delays({ links, by, groups }) {
  const sites = [...new Set(links.map((link) => link.from))];
  const [short, slowest] = [
    (/** @type {string} */ site) => site.slice(site.indexOf("=") + 1),
    Math.max(...links.map((it) => it.rtt)),
  ];
  /** @type {(to: string) => [string, (from: string) => Child, string]} */
  const column = (to) => [
    short(to),
    (from) => {
      const link = links.find((it) => it.from === from && it.to === to);
      const title =
        link && `${bitRate(link.bandwidth)}, ${link.source === "labels" ? "guessed from labels" : link.source}`;
      return (
        link &&
        h(
          "span.heat",
          { title, style: `--heat: ${Math.round((35 * link.rtt) / (slowest || 1))}%` },
          link.source === "labels" && "~",
          latency(link.rtt),
        )
      );
    },
    "number",
  ];
  const note =
    groups.length > sites.length + 1 ? `The first ${sites.length}; ~ is a guess` : "~ is a guess from labels";
  return (
    sites.length > 1 &&
    card(
      `Round trips by ${by}`,
      h("span.muted", {}, note),
      table(sites, String, [["From", short], ...sites.map(column)]),
    )
  );
}

/** @type {(map: Api<"ClusterMap">, nodes: Api<"MapNode">[]) => Node} */
export function mapLegend({ queues }, nodes) {
  const owners = new Set(
    nodes.flatMap((node) => [node.queue, ...node.gpus.flatMap((run) => [run.owner, run.borrower])]),
  );
  const isAmbiguous = new Set(queues.map((it) => it.allocation)).size > 1;
  const keys = queues
    .filter((_, at) => owners.has(at))
    .map(({ allocation, name }) =>
      h(
        "span",
        {},
        swatch(colourOf(allocation, name)),
        name && isAmbiguous ? `${allocation} / ${name}` : (name ?? allocation),
      ),
    );
  return h("div.keys", { key: "keys" }, h("div.legend", {}, keys), h("div.legend", {}, stateKeys(nodes)));
}

/** @type {(route: Route) => Page<Api<"ClusterMap">>} */
export const mapPage = ({ query: { by, allocation, group, search = "" } }) => ({
  title: "Map",
  async load() {
    /** @type {Api<"ClusterMap">} */
    const map = await get(["map"], { by, allocation });
    // A large map comes without the holders of its GPUs, so those of the nodes that are drawn large are asked for.
    const seen = groupsOf(map, search).flatMap((it) => (it.name === (group ?? it.name) ? it.nodes : []));
    const bare = seen.length > MOST_TILES ? [] : seen.filter((node) => node.gpus.length && !node.devices);
    for (let first = 0; first < bare.length; first += NAMES_AT_ONCE) {
      const part = bare.slice(first, first + NAMES_AT_ONCE);
      /** @type {Api<"ClusterMap">} */
      const detailed = await get(["map"], { node: part.map((node) => node.name).join() });
      const found = new Map(detailed.groups.flatMap((it) => it.nodes).map((node) => [node.name, node]));
      part.forEach((node) => Object.assign(node, found.get(node.name)));
    }
    return map;
  },
  draw(map) {
    const groups = groupsOf(map, search).filter((it) => it.name === (group ?? it.name));
    const nodes = groups.flatMap((it) => it.nodes);
    const allocations = known.overview.allocations.map((it) => it.name);
    /** @type {(event: Event) => void} */
    const oninput = ({ target }) => adjust({ search: /** @type {HTMLInputElement} */ (target).value, group: null });
    return [
      heading(
        "Map",
        group && h("a.button", { href: hrefWith({ group: null }) }, "Show all"),
        input("search", {
          key: "search",
          type: "search",
          placeholder: "Find a node",
          "aria-label": "Find a node",
          "data-value": search,
          oninput,
        }),
        allocations.length > 1 &&
          menu("Allocation", "allocation", [["", "All allocations"], ...allocations], allocation, { group: null }),
        tabs("Group by", "by", map.levels, map.by, { group: null }),
      ),
      nodes.length > 0 && mapLegend(map, nodes),
      nodes.length > MOST_TILES
        ? h(
            "div.blocks",
            { key: "blocks" },
            groups.map((it) => block(it, map)),
          )
        : h(
            "div.groups",
            { key: "groups" },
            groups.map((it) => tiles(it, map)),
          ),
      !nodes.length &&
        h(
          "div.card",
          {},
          empty("No nodes", search || group ? "none matches" : "none belongs to an allocation that you use"),
        ),
      delays(map),
    ];
  },
});
