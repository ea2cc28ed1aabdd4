// Jupyter Servers.

import { call, get } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { place, size } from "../format.js";
import { badge, button, empty, field, heading, input, sentence, table } from "../parts.js";
import { href } from "../route.js";
import { known } from "../session.js";
import { destinationFields, evictions, ownWorkspaces, withDestination } from "./submit.js";

/**
 * A notebook has priority `high` wherever there are queues, so it may evict.
 * @type {(job: (values: import("../dialog.js").Values) => Record<string, unknown>) => {ask: (values: import("../dialog.js").Values) => Promise<Api<"DryRun">>, draw: typeof evictions, effectOf: (run?: Api<"DryRun">) => unknown}}
 */
const previewOf = (job) => ({
  ask: (values) => call("POST", ["notebook-dry-run"], { body: job(values) }),
  draw: evictions,
  effectOf: (run) => run?.victims,
});

/** @type {(notebook: Api<"NotebookStatus">) => void} */
const resume = ({ id, name, workspace, allocation, queue, gpus, cpus, memory }) =>
  openDialog({
    title: `Resume notebook ${name}?`,
    verb: "Resume",
    body: () => null,
    preview: previewOf(() => ({ workspace, allocation, queue, gpus, cpus, memory: memory ? `${memory}B` : undefined })),
    act: () => call("POST", ["notebooks", id, "resume"]),
  });

async function start() {
  const workspaces = await ownWorkspaces();
  openDialog({
    title: "Start a notebook",
    verb: "Start",
    body: (values) => [
      field("Name", input("name")),
      field("Pause when idle for", input("idle", { placeholder: "such as 1h" })),
      destinationFields(workspaces, values, false),
      field("GPUs", input("gpus", { inputmode: "decimal", placeholder: "0" })),
      field("CPUs", input("cpus", { inputmode: "decimal" })),
      field("Memory", input("memory", { placeholder: "such as 16Gi" })),
      field("Image", input("image")),
    ],
    preview: previewOf((values) => withDestination({ ...values, idle: undefined })),
    act: ({ idle, ...rest }) => call("POST", ["notebooks"], { body: { ...withDestination(rest), pause: { idle } } }),
  });
}

/** @param {string} id */
async function enter(id) {
  // A browser opens a tab only while the click is fresh.
  const tab = window.open();
  if (!tab) throw new Error("the browser would not open a tab; allow this page's pop-ups");
  tab.opener = null;
  try {
    /** @type {Api<"Ticket">} */
    const ticket = await call("POST", ["notebooks", id, "ticket"]);
    tab.location.href = ticket.url;
  } catch (error) {
    tab.close();
    throw error;
  }
}

/** @type {(notebook: Api<"NotebookStatus">) => Node} */
function actions(notebook) {
  const { id, name, state, owner } = notebook;
  const [isOwn, rests] = [owner === known.me.name, ["paused", "failed"].includes(state)];
  /** @type {(verb: string, effect: string, method: string, ...path: string[]) => Node} */
  const confirmed = (verb, effect, method, ...path) =>
    button(verb, () =>
      openDialog({
        title: `${verb} notebook ${name}?`,
        verb,
        isDangerous: true,
        body: () => h("p", {}, effect),
        act: () => call(method, ["notebooks", id, ...path]),
      }),
    );
  return h(
    "div.tools",
    {},
    isOwn && state === "running" && button("Open", () => enter(id), "primary"),
    isOwn && rests && button("Resume", () => resume(notebook)),
    (isOwn || known.me.admin) &&
      (rests
        ? confirmed("Delete", "No file is touched.", "DELETE")
        : confirmed("Pause", "Its kernels stop and its room is given back. Its files stay.", "POST", "pause")),
  );
}

/** @type {() => Page<Api<"NotebookStatus">[]>} */
export const notebooksPage = () => ({
  title: "Notebooks",
  load: () => get(["notebooks"]),
  draw: (notebooks) => [
    heading("Notebooks", button("Start a notebook", start)),
    h(
      "div.card",
      { key: "list" },
      notebooks.length
        ? table(notebooks, (it) => it.id, [
            ["Notebook", (it) => h("a", { href: href(["jobs", it.job]) }, it.name), "name"],
            ["State", (it) => badge(it.state)],
            ["Owner", (it) => it.owner, "wide"],
            ["Queue", place, "wide"],
            ["Size", size, "wide"],
            ["Why", (it) => it.reason && sentence(it.reason.message), "wide prose"],
            ["Actions", actions, "number"],
          ])
        : empty("No notebooks", "a notebook is JupyterLab on the cluster's GPUs, and can pause itself when it is idle"),
    ),
  ],
});
