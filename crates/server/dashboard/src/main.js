// The frame around the pages: signing in, moving between them, and keeping the one that is seen fresh.

import { Refusal, isSignedIn, signIn, signOut } from "./api.js";
import { h, show, valuesOf } from "./dom.js";
import { moment, now } from "./format.js";
import { adminPage } from "./pages/admin.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { mapPage } from "./pages/map.js";
import { nodePage } from "./pages/node.js";
import { notebooksPage } from "./pages/notebooks.js";
import { overviewPage } from "./pages/overview.js";
import { submitPage } from "./pages/submit.js";
import { timelinePage } from "./pages/timeline.js";
import { usagePage } from "./pages/usage.js";
import { button, callout, empty, field, heading, input, sentence, toast, trouble } from "./parts.js";
import { here, href } from "./route.js";
import { known, learn } from "./session.js";

const USUAL_PAUSE = 2000;
const SECTIONS = [
  ["", "Overview"],
  ["map", "Map"],
  ["timeline", "Timeline"],
  ["jobs", "Jobs"],
  ["notebooks", "Notebooks"],
  ["usage", "Usage"],
  ["admin", "Admin"],
];

/** @type {Map<string, (route: Route) => Page<unknown>>} By path, with `*` for a name. */
const PAGES = new Map(
  Object.entries({
    "": overviewPage,
    map: mapPage,
    "nodes/*": nodePage,
    timeline: timelinePage,
    jobs: jobsPage,
    "jobs/*": jobPage,
    submit: submitPage,
    notebooks: notebooksPage,
    usage: usagePage,
    admin: adminPage,
  }),
);

/** @type {() => Page<unknown>} */
const noSuchPage = () => ({
  title: "No such page",
  load: () => Promise.reject(new Error("there is no such page")),
  draw: () => null,
});

/** @typedef {{page: Page<unknown>, path: string, loaded?: {data: unknown, at: number}, error?: unknown}} Visit */

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
/** @type {Visit} The one that the address names. */
let wanted;
/** @type {Visit | undefined} The one that is seen, which stays until the next has its data. */
let shown;
/** @type {unknown} */
let signInTrouble;
let [timer, turn, learnedAt] = [0, 0, -Infinity];

function signInForm() {
  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    await enter(valuesOf(event.target).token ?? "");
    await load();
  }
  return h(
    "main.gate",
    { key: "gate" },
    h(
      "form.card",
      { onsubmit },
      h("h1.brand", {}, h("img", { src: "dashboard/icon.svg", alt: "" }), "allot"),
      h(
        "p",
        {},
        sentence("run `allot dashboard` for a link that signs you in, or paste a token from `allot token create`"),
      ),
      field("Token", input("token", { type: "password", required: true, autofocus: true })),
      signInTrouble ? callout("error", trouble(signInTrouble)) : null,
      h("button.primary", {}, "Sign in"),
    ),
  );
}

function topBar() {
  const section = { nodes: "map", submit: "jobs" }[here().path[0]] ?? here().path[0] ?? "";
  const isManager = known.me.admin || known.overview.allocations?.some((it) => it.manageable);
  const links = SECTIONS.filter(([path]) => path !== "admin" || isManager).map(([path, name]) =>
    h("a", { href: href([path]), "aria-current": path === section && "page" }, name),
  );
  return h(
    "header.top",
    { key: "top" },
    h("button.skip", { onclick: focusHeading }, "Skip to the page"),
    h("a.brand", { href: href([]) }, h("img", { src: "dashboard/icon.svg", alt: "" }), "allot"),
    h("nav", { "aria-label": "Pages" }, links),
    h(
      "div.tools",
      {},
      h("a.button.primary", { href: href(["submit"]) }, "Submit a job"),
      h("span.user", {}, known.me.name),
      button("Sign out", signOut, "quiet"),
    ),
  );
}

/** @type {(visit: Visit) => Child} */
function body({ page, loaded, error }) {
  if (!loaded) {
    const hint = error instanceof Error ? error.message : String(error);
    const home = h("a.button", { href: href([]) }, "Go to the overview");
    return [heading(page.title), h("div.card", { role: "alert" }, empty("This cannot be shown", hint, home))];
  }
  const notices = [
    error ? callout("error", trouble(error), ` This is how things stood at ${moment(loaded.at)}.`) : null,
    known.server.troubles?.map((it) => callout("warning", sentence(it))),
  ];
  return [h("div.notices", { key: "notices" }, notices), page.draw(loaded.data)];
}

function draw() {
  document.title = `${isSignedIn() ? (shown ?? wanted).page.title : "Sign in"} · allot`;
  if (!isSignedIn()) return show(app, signInForm());
  const main = shown
    ? h("main", { key: `page ${shown.path}`, "aria-busy": String(shown !== wanted) }, body(shown))
    : null;
  show(app, topBar(), main);
  // The address may have changed under a control, as it does when one goes back.
  for (const control of /** @type {NodeListOf<HTMLInputElement>} */ (app.querySelectorAll("[data-value]"))) {
    if (control !== document.activeElement && shown === wanted) control.value = control.dataset.value ?? "";
  }
}

function focusHeading() {
  app.querySelector("h1")?.focus({ preventScroll: true });
}

async function load() {
  const [visit, mine] = [wanted, ++turn];
  clearTimeout(timer);
  if (!isSignedIn()) {
    shown = visit.loaded = undefined;
    return draw();
  }
  const began = performance.now();
  try {
    // A new page need not wait for what the last one has just learned.
    if (visit === shown || began - learnedAt > 2 * USUAL_PAUSE) {
      await learn();
      learnedAt = began;
    }
    const data = await visit.page.load();
    if (mine === turn) [visit.loaded, visit.error] = [{ data, at: now() }, undefined];
  } catch (error) {
    visit.error = error;
    if (!isSignedIn()) signInTrouble = error;
    // What they may no longer see must not stay on the screen.
    if (error instanceof Refusal && [401, 403, 404].includes(error.status)) visit.loaded = undefined;
  }
  if (mine !== turn) return;
  const hasMoved = shown !== undefined && shown.path !== visit.path;
  shown = visit;
  draw();
  if (hasMoved) {
    scrollTo(0, 0);
    focusHeading();
  }
  // A page that is slow to come is asked for less often.
  const pause = Math.max(
    visit.error ? USUAL_PAUSE : (visit.page.every ?? USUAL_PAUSE),
    10 * (performance.now() - began),
  );
  timer = setTimeout(() => document.hidden || load(), Math.min(pause, 30_000));
}

/** @param {string} token */
async function enter(token) {
  try {
    await signIn(token);
    [signInTrouble, learnedAt] = [undefined, -Infinity];
  } catch (error) {
    const isWrong = error instanceof Refusal && error.message.includes("Authorization");
    signInTrouble = isWrong ? new Error("that token is wrong, or has been revoked") : error;
    if (isSignedIn()) toast("error", trouble(signInTrouble));
  }
}

async function navigate() {
  const [first, secret] = here().path;
  if (first === "enter") history.replaceState(null, "", href([]));
  const route = here();
  const open = PAGES.get(route.path.map((part, at) => (at ? "*" : part)).join("/")) ?? noSuchPage;
  wanted = { page: open(route), path: route.path.join("/") };
  // Someone else's link must not replace a session. The server sees to that for tickets, and a demo's link has a token.
  if (first === "enter" && secret && (!isSignedIn() || secret.startsWith("allot_ticket_"))) await enter(secret);
  draw();
  await load();
}

document.body.append(h("div", { id: "toasts", role: "status" }));
addEventListener("hashchange", navigate);
addEventListener("allot-refresh", load);
addEventListener("allot-redraw", draw);
addEventListener("storage", load);
document.addEventListener("visibilitychange", () => document.hidden || load());
await navigate();
