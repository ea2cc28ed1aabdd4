// Jobs, newest first.

import { send } from "../api.js";
import { h } from "../dom.js";
import { jobTable } from "../job-table.js";
import { empty, heading, input, menu, tabs } from "../parts.js";
import { adjust, href, hrefWith } from "../route.js";
import { known } from "../session.js";

const PAGE = 50;
const TYPING_PAUSE = 150;
/** @type {import("../parts.js").Choice[]} */
const STATES = [
  ["", "All"],
  ["starting,running,stopping", "Running"],
  ["pending", "Waiting"],
  ["held", "Held"],
  ["succeeded", "Succeeded"],
  ["failed,timed_out,preempted,expired", "Failed"],
  ["cancelled", "Cancelled"],
];
let typing = 0;

/** @type {(query: Route["query"]) => Child} */
function filters({ search, state, user, allocation, queue, workspace }) {
  /** @type {(event: Event) => void} */
  function oninput({ target }) {
    const box = /** @type {HTMLInputElement} */ (target);
    clearTimeout(typing);
    typing = setTimeout(() => box.isConnected && adjust({ search: box.value.trim(), after: null }), TYPING_PAUSE);
  }
  const { allocations } = known.overview;
  const queues = allocations.filter((it) => it.name === (allocation ?? it.name)).flatMap((it) => it.queues);
  /** @type {(label: string, key: string, names: (string | undefined)[], chosen?: string, also?: Query) => Child} */
  function narrow(label, key, names, chosen, also) {
    const all = [...new Set([...names, chosen])].filter((it) => it !== undefined);
    return (
      (all.length > 1 || chosen) && menu(label, key, [["", `All ${key}s`], ...all], chosen, { after: null, ...also })
    );
  }
  const users = [...new Set([known.me.name, user ?? known.me.name])];
  return h(
    "div.tools.filters",
    { key: "filters" },
    input("search", {
      key: "search",
      type: "search",
      maxlength: 200,
      placeholder: "Search by name, user or id",
      "aria-label": "Search",
      "data-value": search ?? "",
      oninput,
    }),
    tabs("State", "state", STATES, state, { after: null }),
    menu("User", "user", [["", "All users"], ...users], user, { after: null }),
    narrow("Workspace", "workspace", known.me.workspaces, workspace),
    narrow(
      "Allocation",
      "allocation",
      allocations.map((it) => it.name),
      allocation,
      { queue: null },
    ),
    narrow(
      "Queue",
      "queue",
      queues.map((it) => it.name),
      queue,
    ),
  );
}

/** @type {(route: Route) => Page<{jobs: Job[], hasMore: boolean}>} */
export const jobsPage = ({ query }) => ({
  title: "Jobs",
  async load() {
    const { search, state, user, workspace, allocation, queue, array, parent, after } = query;
    const filter = {
      state,
      user,
      workspace,
      allocation,
      queue,
      array,
      parent,
      after,
      limit: PAGE,
      newest_first: true,
      quick: true,
    };
    // A list, unlike a job's own route, takes an unknown id calmly.
    const byId =
      (!array || search?.startsWith(`${array}_`)) && !after && /^[1-9]\d{0,8}(_\d{1,6})?$/.test(search ?? "")
        ? [{ ...filter, array: search }]
        : [];
    const pages = await Promise.all([...byId, { ...filter, search }].map((query) => send("GET", ["jobs"], { query })));
    /** @type {Job[]} */
    const jobs = (await Promise.all(pages.map((page) => page.json()))).flat();
    return {
      jobs: [...new Map(jobs.map((job) => [job.id, job])).values()],
      hasMore: pages[byId.length].headers.has("Link"),
    };
  },
  draw({ jobs, hasMore }) {
    const nothing = Object.keys(query).length
      ? empty("No job matches", "try fewer filters", h("a.button", { href: href(["jobs"]) }, "Clear the filters"))
      : empty(
          "No jobs yet",
          "submit one here, or with `allot run -- python train.py`",
          h("a.button", { href: href(["submit"]) }, "Submit a job"),
        );
    const title = query.array
      ? `Members of array ${query.array}`
      : query.parent
        ? `Children of job ${query.parent}`
        : "Jobs";
    return [
      heading(title),
      filters(query),
      h("div.card", { key: "list" }, jobs.length ? jobTable(jobs) : nothing),
      h(
        "nav.tools",
        { key: "pages", "aria-label": "More jobs" },
        query.after && h("a.button", { href: hrefWith({ after: null }) }, "Newest"),
        hasMore &&
          h("a.button", { href: hrefWith({ after: jobs.at(-1)?.id }), onclick: () => scrollTo(0, 0) }, "Older"),
      ),
    ];
  },
});
